//! The search over pairs of end states.
//!
//! An end's steps depend on its own state alone, so the real code runs once for each of those,
//! and the far larger number of pairs costs only look-ups. States are compared exactly.
//!
//! Steps that are not optional are followed depth first. If they form no cycle, and every state
//! without one passes the oracle, then whenever the applications stop starting things, any
//! schedule brings the channel to a proper rest.

use std::fmt;
use std::rc::Rc;

use indexmap::IndexMap;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rustc_hash::FxBuildHasher;

use crate::application::{Application, Call};
use crate::config::Config;
use crate::flaw::Flaw;
use crate::oracle::Direction;

/// One end, whose states and packets are numbered. State 0 is the first.
pub(crate) trait End {
    fn steps(&mut self, state: u32) -> Rc<Steps>;
    /// The state after the peer's `packet`, or `None` if nobody is there to take it.
    fn receive(&mut self, state: u32, packet: u32) -> Option<Result<u32, Flaw>>;
    fn application(&self, state: u32) -> &Application;
    fn describe(&mut self, state: u32) -> String;
}

#[derive(Default)]
pub(crate) struct Steps {
    pub(crate) steps: Vec<Step>,
    /// The calls that cannot succeed in this state.
    pub(crate) waits: Vec<Call>,
}

pub(crate) struct Step {
    pub(crate) action: Action,
    pub(crate) optional: bool,
    pub(crate) next: Result<u32, Flaw>,
    pub(crate) packet: Option<u32>,
    /// Ring bytes committed, and ring bytes released.
    pub(crate) moved: [u16; 2],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    /// `reports` completions of requests have appeared just before it.
    Call {
        call: Call,
        reports: u8,
    },
    Deliver(&'static str),
}

#[derive(Debug, Default)]
pub(crate) struct Explored {
    pub(crate) states: usize,
    /// Whether both ends closed on some path.
    pub(crate) closed: bool,
    /// Whether both `write_and_ring` and `poll_immediate` carried a message.
    pub(crate) went_fast: bool,
}

pub(crate) struct Counterexample {
    pub(crate) flaw: Flaw,
    trace: Vec<(usize, Action)>,
    /// Both ends, in the last state of the trace.
    ends: [String; 2],
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct State {
    ends: [u32; 2],
    /// By sender: see [`Direction::span`].
    spans: [i16; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    Waiting,
    OnPath,
    Done,
}

struct Node {
    parent: u32,
    visit: Visit,
}

struct Search<'a> {
    ends: [&'a mut dyn End; 2],
    ring: i32,
    nodes: IndexMap<State, Node, FxBuildHasher>,
    closed: bool,
}

enum Task {
    Enter(usize),
    Leave(usize),
}

pub(crate) fn explore(
    config: &Config,
    ends: [&mut dyn End; 2],
) -> Result<Explored, Counterexample> {
    let mut search = Search::new(config, ends);
    let mut tasks = Vec::new();
    let mut root = 0;
    while root < search.nodes.len() {
        tasks.push(Task::Enter(root));
        root += 1;
        while let Some(task) = tasks.pop() {
            match task {
                Task::Enter(index) if search.nodes[index].visit == Visit::Waiting => {
                    search.nodes[index].visit = Visit::OnPath;
                    tasks.push(Task::Leave(index));
                    search.expand(index, &mut tasks)?;
                }
                Task::Enter(_) => {}
                Task::Leave(index) => search.nodes[index].visit = Visit::Done,
            }
        }
    }
    Ok(search.summary())
}

/// Takes `length` random steps, and tries every other step from each state on the way. This
/// reaches sizes that are too large to explore.
pub(crate) fn walk(
    config: &Config,
    ends: [&mut dyn End; 2],
    (seed, length): (u64, usize),
) -> Result<Explored, Counterexample> {
    let (mut search, mut rng) = (Search::new(config, ends), SmallRng::seed_from_u64(seed));
    let mut index = 0;
    for _ in 0..length {
        search.expand(index, &mut Vec::new())?;
        let state = search.state(index);
        let mut choices = Vec::new();
        for side in 0..2 {
            let steps = search.ends[side].steps(state.ends[side]);
            choices.extend(steps.steps.iter().filter_map(|it| search.take(state, side, it)?.ok()));
        }
        // When both ends have closed, it starts again.
        index = choices.choose(&mut rng).and_then(|it| search.nodes.get_index_of(it)).unwrap_or(0);
    }
    Ok(search.summary())
}

impl<'a> Search<'a> {
    fn new(config: &Config, ends: [&'a mut dyn End; 2]) -> Self {
        let first = (State::default(), Node { parent: 0, visit: Visit::Waiting });
        Self { ends, ring: config.ring as i32, nodes: [first].into_iter().collect(), closed: false }
    }

    fn summary(&self) -> Explored {
        Explored { states: self.nodes.len(), closed: self.closed, went_fast: false }
    }

    fn expand(&mut self, index: usize, tasks: &mut Vec<Task>) -> Result<(), Counterexample> {
        let state = self.state(index);
        let steps = [0, 1].map(|side| self.ends[side].steps(state.ends[side]));
        let mut at_rest = true;
        for (side, steps) in steps.iter().enumerate() {
            for step in &steps.steps {
                let last = Some((side, step.action));
                let Some(next) = self.take(state, side, step) else { continue };
                let next = next.map_err(|flaw| self.counterexample(flaw, index, last))?;
                if next == state {
                    continue;
                }
                let entry = self.nodes.entry(next);
                let next = entry.index();
                let node = entry.or_insert(Node { parent: index as u32, visit: Visit::Waiting });
                at_rest &= step.optional;
                match node.visit {
                    _ if step.optional => {}
                    Visit::Waiting => tasks.push(Task::Enter(next)),
                    Visit::OnPath => {
                        return Err(self.counterexample(Flaw::EndlessTraffic, index, last));
                    }
                    Visit::Done => {}
                }
            }
        }
        let verdict = [0, 1].into_iter().try_for_each(|side| {
            let direction = self.direction(state, side);
            direction.check_always()?;
            if at_rest {
                direction.check_at_rest(&steps[side].waits, &steps[1 - side].waits)?;
            }
            Ok(())
        });
        self.closed |= (0..2).all(|side| self.ends[side].application(state.ends[side]).gone);
        verdict.map_err(|flaw| self.counterexample(flaw, index, None))
    }

    fn take(&mut self, mut state: State, side: usize, step: &Step) -> Option<Result<State, Flaw>> {
        let peer = match step.packet {
            Some(packet) => self.ends[1 - side].receive(state.ends[1 - side], packet)?,
            None => Ok(state.ends[1 - side]),
        };
        state.spans[side] += step.moved[0] as i16;
        state.spans[1 - side] -= step.moved[1] as i16;
        Some(step.next.and_then(|next| {
            (state.ends[side], state.ends[1 - side]) = (next, peer?);
            Ok(state)
        }))
    }

    fn state(&self, index: usize) -> State {
        *self.nodes.get_index(index).unwrap().0
    }

    fn direction(&self, state: State, sender: usize) -> Direction<'_> {
        Direction {
            sender: self.ends[sender].application(state.ends[sender]),
            receiver: self.ends[1 - sender].application(state.ends[1 - sender]),
            span: state.spans[sender].into(),
            ring: self.ring,
        }
    }

    /// Finds again the step from each state's parent.
    fn counterexample(
        &mut self,
        flaw: Flaw,
        mut index: usize,
        last: Option<(usize, Action)>,
    ) -> Counterexample {
        let state = self.state(index);
        let ends = [0, 1].map(|side| self.ends[side].describe(state.ends[side]));
        let mut trace = Vec::from_iter(last);
        while index > 0 {
            let parent = self.nodes[index].parent as usize;
            let (from, to) = (self.state(parent), self.state(index));
            trace.extend((0..2).find_map(|side| {
                let steps = self.ends[side].steps(from.ends[side]);
                let mut steps = steps.steps.iter();
                let step = steps.find(|step| self.take(from, side, step) == Some(Ok(to)))?;
                Some((side, step.action))
            }));
            index = parent;
        }
        trace.reverse();
        Counterexample { flaw, trace, ends }
    }
}

impl fmt::Display for Counterexample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.trace.iter().try_for_each(|(side, action)| {
            let name = ["connector", "acceptor"][*side];
            match action {
                Action::Call { call, reports: 0 } => writeln!(f, "  {name}: {call:?}"),
                Action::Call { call, reports } => {
                    writeln!(f, "  {name}: {call:?}, with {reports} more completed")
                }
                Action::Deliver(what) => writeln!(f, "  {name}'s device: delivers {what}"),
            }
        })?;
        let [connector, acceptor] = &self.ends;
        write!(f, "connector: {connector}\nacceptor: {acceptor}\nflaw: {:?}", self.flaw)
    }
}
