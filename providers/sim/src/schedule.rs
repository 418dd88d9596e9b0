//! Which of the possible things happens next.

#![forbid(unsafe_code)]

use crate::delivery::Path;
use crate::dice::Dice;
use crate::endpoint::{Endpoint, State};
use crate::{Options, Side};

#[derive(Clone, Copy, Debug)]
enum Action {
    Transmit,
    Report,
    Answer,
    Deliver,
}

/// Without reordering, the first that is possible happens.
const ACTIONS: [Action; 4] = [Action::Transmit, Action::Report, Action::Answer, Action::Deliver];

#[derive(Debug)]
pub(crate) struct Schedule {
    pub(crate) link_up: bool,
    dice: Dice,
    /// The side that goes first at the next step.
    turn: Side,
    /// How many more turns each side's actions let pass, once drawn.
    delays: [[Option<u16>; ACTIONS.len()]; 2],
}

impl Schedule {
    pub(crate) const fn new(seed: u64) -> Self {
        Self { link_up: true, dice: Dice(seed), turn: Side::A, delays: [[None; ACTIONS.len()]; 2] }
    }

    pub(crate) fn step(&mut self, ends: &mut [Endpoint; 2], options: &Options) -> bool {
        self.turn = if options.reorder && self.dice.flip() { self.turn } else { self.turn.peer() };
        self.step_side(self.turn, ends, options) || self.step_side(self.turn.peer(), ends, options)
    }

    fn step_side(&mut self, side: Side, [a, b]: &mut [Endpoint; 2], options: &Options) -> bool {
        let (from, to) = if side == Side::A { (a, b) } else { (b, a) };
        if from.state != State::Ready {
            return false;
        }
        let connected = self.link_up && !from.faults.hold_requests;
        let reports = (self.link_up || from.iwarp) && !from.faults.hold_completions;
        let first = if options.reorder { self.dice.below(ACTIONS.len() as u32) } else { 0 };
        let mut path = Path { from, to, dice: &mut self.dice, options };
        let mut actions =
            (0..ACTIONS.len()).map(|it| ACTIONS[(first as usize + it) % ACTIONS.len()]);
        let Some(action) = actions.find(|action| match action {
            Action::Transmit => path.can_transmit(),
            Action::Report => reports && path.from.can_settle(),
            Action::Answer => connected && path.can_answer(),
            Action::Deliver => connected && path.can_deliver(),
        }) else {
            return false;
        };

        if options.max_delay > 0 {
            let delay = &mut self.delays[side as usize][action as usize];
            let draw = || path.dice.below(u32::from(options.max_delay) + 1) as u16;
            *delay = delay.unwrap_or_else(draw).checked_sub(1);
            if delay.is_some() {
                return true;
            }
        }
        match action {
            Action::Transmit => path.transmit(),
            Action::Report => path.report(),
            Action::Answer => path.answer(),
            Action::Deliver => path.deliver(),
        }
        true
    }
}
