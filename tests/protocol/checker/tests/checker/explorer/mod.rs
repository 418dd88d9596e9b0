//! Numbers the states of one real link with its application and its end of the device.
//!
//! This module is compiled twice: its parent's `subject` is core, or core's patched copy.

mod calls;
mod port;

use std::cell::RefCell;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use self::calls::{Caller, Writer};
use self::port::{Port, PortLink};
use super::subject::transfer::Transfers;
use super::subject::{self, Mode, Snapshot, Stats};
use crate::application::{Application, Call};
use crate::config::{Config, Role};
use crate::device::{BLANK, Completion, Device, Packet};
use crate::flaw::{Flaw, require};
use crate::search::{self, Action, Counterexample, Explored, Step, Steps};

pub(crate) fn explore(config: &Config) -> Result<Explored, Counterexample> {
    run(config, None, |ends| search::explore(config, ends))
}

/// Turns the subject's fast path on or off.
type Switch = fn(bool);

/// With a `switch`, each call is made twice from the same state, and must have the same effect.
pub(crate) fn run(
    config: &Config,
    switch: Option<Switch>,
    search: impl FnOnce([&mut dyn search::End; 2]) -> Result<Explored, Counterexample>,
) -> Result<Explored, Counterexample> {
    let packets = RefCell::default();
    let ports = config.ends.map(|role| Port::new(config, role));
    let [first, second] = port::connect(&ports);
    let mut connector = End { switch, ..End::new(config, &ports[0], first, &packets, true) };
    let mut acceptor = End { switch, ..End::new(config, &ports[1], second, &packets, false) };
    let explored = search([&mut connector, &mut acceptor])?;
    let went_fast = ports.iter().any(|port| port.fast_sent.get())
        && ports.iter().any(|port| port.fast_received.get());
    Ok(Explored { went_fast, ..explored })
}

type Table<T> = IndexSet<T, FxBuildHasher>;

fn number<T: Hash + Eq>(table: &mut Table<T>, value: T) -> u32 {
    table.insert_full(value).0 as u32
}

fn counters(stats: Stats) -> [u64; 12] {
    [
        stats.messages_sent,
        stats.messages_received,
        stats.bytes_sent,
        stats.bytes_received,
        stats.writes,
        stats.data_sends,
        stats.control_sends,
        stats.doorbells,
        stats.data_receives,
        stats.control_receives,
        stats.transfers,
        stats.bytes_transferred,
    ]
}

/// The large parts are numbers in tables of their own.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct State {
    link: u32,
    exposed: u32,
    private: u32,
    application: Application,
    device: Device,
}

/// What a call returned, and what the application then knows.
#[derive(Clone, PartialEq)]
struct Returned {
    succeeded: Result<bool, Flaw>,
    application: Application,
    writer: Writer,
    moved: [u16; 2],
}

struct End<'a> {
    config: &'a Config,
    role: Role,
    port: &'a Port,
    link: PortLink<'a>,
    /// Whether released records may be blanked. In the trailer form the link clears them.
    blanked: bool,
    switch: Option<Switch>,
    packets: &'a RefCell<Table<Packet>>,
    links: Table<(Snapshot<Transfers>, Writer)>,
    images: Table<Vec<u8>>,
    states: Table<State>,
    steps: Vec<Option<Rc<Steps>>>,
    arrivals: FxHashMap<(u32, u32), Option<Result<u32, Flaw>>>,
}

impl<'a> End<'a> {
    fn new(
        config: &'a Config,
        port: &'a Port,
        link: PortLink<'a>,
        packets: &'a RefCell<Table<Packet>>,
        awaits_hello: bool,
    ) -> Self {
        let blanked = link.recv_mode() != Mode::Trailer;
        if blanked {
            port.exposed.fill(0..(config.ring + config.largest_record()) as usize, BLANK);
        }
        port.device.borrow_mut().receives -= u32::from(awaits_hello);
        let mut end = Self {
            config,
            role: port.role,
            port,
            link,
            blanked,
            switch: None,
            packets,
            links: Table::default(),
            images: Table::default(),
            states: Table::default(),
            steps: Vec::new(),
            arrivals: FxHashMap::default(),
        };
        let application =
            Application { awaits_hello, budget: end.role.budget, ..Default::default() };
        end.save(application, calls::new_writer(config));
        end
    }

    /// Puts the link, its memory and its device into `state`.
    fn load(&mut self, state: &State) -> Writer {
        let (snapshot, writer) = &self.links[state.link as usize];
        self.port.exposed.write(0, &self.images[state.exposed as usize]);
        self.port.private.write(0, &self.images[state.private as usize]);
        self.port.reset(state.device.clone());
        // SAFETY: the snapshot is this link's, and was saved with that memory and device.
        unsafe { self.link.restore(snapshot) };
        writer.clone()
    }

    fn save(&mut self, application: Application, writer: Writer) -> u32 {
        let device = self.port.device.take();
        let state = if application.gone {
            // Whatever the device had not delivered is lost.
            let has_last_value = application.has_last_value;
            let (gone, ended, shut_down) = (true, true, true);
            let application =
                Application { gone, ended, shut_down, has_last_value, ..Default::default() };
            State { application, ..State::default() }
        } else {
            let private = self.live_memory(&device);
            State {
                link: number(&mut self.links, (self.link.snapshot(), writer)),
                exposed: number(&mut self.images, self.port.exposed.read()),
                private: number(&mut self.images, private),
                application,
                device,
            }
        };
        number(&mut self.states, state)
    }

    /// The private region, blanked where neither the link nor the device will read it.
    fn live_memory(&self, device: &Device) -> Vec<u8> {
        let all = self.port.private.read();
        let mut live = vec![BLANK; all.len()];
        for span in self.link.spans_in_use().chain(device.sources()) {
            live[span.clone()].copy_from_slice(&all[span]);
        }
        live
    }

    fn make(&mut self, state: &State, call: Call) -> Returned {
        let writer = self.load(state);
        let mut caller = Caller {
            config: self.config,
            port: self.port,
            link: &self.link,
            blanked: self.blanked,
            application: state.application.clone(),
            writer,
            moved: [0; 2],
        };
        let succeeded =
            catch_unwind(AssertUnwindSafe(|| caller.make(call))).unwrap_or(Err(Flaw::CallFailed));
        let Caller { application, writer, moved, .. } = caller;
        Returned { succeeded, application, writer, moved }
    }

    /// Compares the link, every live byte of its memory, its requests and its counters.
    fn make_on_both_paths(&mut self, state: &State, call: Call, switch: Switch) -> Returned {
        let [general, fast] = [false, true].map(|fast| {
            switch(fast);
            self.port.offers_shortcuts.set(fast);
            let before = counters(self.link.stats());
            let returned = self.make(state, call);
            let after = counters(self.link.stats());
            let counted = Vec::from_iter(after.iter().zip(before).map(|(now, then)| now - then));
            let link = self.link.snapshot().without_fast_limits();
            let device = self.port.device.borrow().clone();
            (returned, link, [self.port.exposed.read(), self.live_memory(&device)], device, counted)
        });
        let succeeded = require(fast == general, Flaw::PathsDiffer).and(fast.0.succeeded);
        Returned { succeeded, ..fast.0 }
    }

    /// Returns the step and whether the call was refused, unless it left a report unpolled.
    fn call(&mut self, state: &State, call: Call, optional: bool) -> Option<(Step, bool)> {
        let Returned { succeeded, application, writer, moved } = match self.switch {
            Some(switch) => self.make_on_both_paths(state, call, switch),
            None => self.make(state, call),
        };
        if succeeded.is_ok() && self.port.device.borrow().unpolled_reports() > 0 {
            return None;
        }
        let next = succeeded.map(|_| self.save(application, writer));
        let action = Action::Call { call, reports: state.device.unpolled_reports() as u8 };
        Some((Step { action, optional, next, packet: None, moved }, succeeded == Ok(false)))
    }

    fn application_steps(&mut self, mut state: State, into: &mut Steps) {
        loop {
            into.waits = Vec::from_iter(state.application.blocked_in);
            let woken = !state.device.completions.is_empty();
            for (call, optional) in state.application.calls(self.config, &self.role, woken) {
                if let Some((step, refused)) = self.call(&state, call, optional) {
                    into.steps.push(step);
                    into.waits.extend(refused.then_some(call));
                }
            }
            let Some(device) = state.device.report(self.config) else { return };
            state.device = device;
        }
    }

    fn device_steps(&mut self, state: &State, into: &mut Steps) {
        let private = &self.images[state.private as usize];
        let mut transmissions = state.device.transmissions(self.config, private);
        if state.application.gone && !state.device.disconnected {
            transmissions
                .push((Device { disconnected: true, ..Device::default() }, Packet::Disconnect));
        }
        for (device, packet) in transmissions {
            let mut next = State { device, application: state.application.clone(), ..*state };
            let action = Action::Deliver(match &packet {
                Packet::Write { .. } => "a WRITE, or a piece of it",
                Packet::Send(_) => "a SEND",
                Packet::Probe => "a probe",
                Packet::Disconnect => "the disconnection",
                Packet::Fragment(fragment) => {
                    next.application.transfers_done += u32::from(fragment.last);
                    "a fragment"
                }
            });
            let next = if next.device.sources().eq(state.device.sources()) {
                number(&mut self.states, next)
            } else {
                // Saving it afresh blanks the source that has been fetched.
                let writer = self.load(&next);
                self.save(next.application, writer)
            };
            let packet = Some(number(&mut self.packets.borrow_mut(), packet));
            into.steps.push(Step {
                action,
                optional: false,
                next: Ok(next),
                packet,
                moved: [0; 2],
            });
        }
    }

    fn arrive(&mut self, mut state: State, packet: &Packet) -> Result<u32, Flaw> {
        match packet {
            Packet::Write { to, bytes, imm } => {
                let mut exposed = self.images[state.exposed as usize].clone();
                state.device.place(self.config, (*to, bytes), &mut exposed, self.blanked)?;
                state.exposed = number(&mut self.images, exposed);
                if let Some(imm) = imm {
                    state.device.consume_receive(Completion::Immediate(*imm))?;
                }
            }
            Packet::Send(bytes) => {
                state.device.consume_receive(Completion::Received(bytes.clone()))?
            }
            Packet::Fragment(fragment) => state.application.serve(*fragment)?,
            Packet::Probe => {}
            Packet::Disconnect if state.application.gone => {}
            Packet::Disconnect => {
                state.device.disconnect();
                state.application.probing = false;
            }
        }
        Ok(number(&mut self.states, state))
    }
}

impl search::End for End<'_> {
    fn steps(&mut self, index: u32) -> Rc<Steps> {
        let index = index as usize;
        if let Some(Some(steps)) = self.steps.get(index) {
            return steps.clone();
        }
        let state = self.states[index].clone();
        let mut steps = Steps::default();
        self.device_steps(&state, &mut steps);
        self.application_steps(state, &mut steps);
        // Most calls change nothing most of the time, and the search need not try those.
        let is_idle = |step: &Step| step.next == Ok(index as u32) && step.moved == [0; 2];
        steps.steps.retain(|step| step.packet.is_some() || !is_idle(step));
        self.steps.resize(self.states.len(), None);
        self.steps[index].insert(Rc::new(steps)).clone()
    }

    fn receive(&mut self, state: u32, packet: u32) -> Option<Result<u32, Flaw>> {
        if let Some(&known) = self.arrivals.get(&(state, packet)) {
            return known;
        }
        let before = self.states[state as usize].clone();
        let arriving = self.packets.borrow()[packet as usize].clone();
        let taken = !before.application.gone || arriving == Packet::Disconnect;
        let after = taken.then(|| self.arrive(before, &arriving));
        self.arrivals.insert((state, packet), after);
        after
    }

    fn application(&self, state: u32) -> &Application {
        &self.states[state as usize].application
    }

    fn describe(&mut self, state: u32) -> String {
        let waits = &self.steps(state).waits;
        let State { link, application, device, .. } = &self.states[state as usize];
        let snapshot = &self.links[*link as usize].0;
        format!("waits in {waits:?}\n  {snapshot:?}\n  {application:?}\n  {device:?}")
    }
}
