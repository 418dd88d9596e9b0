//! Turns completions into a count of the oldest requests that are finished.

#![forbid(unsafe_code)]

/// Numbers requests, and tracks which are finished.
#[derive(Debug)]
pub(super) struct Order {
    next: u32,
    oldest: u32,
    /// One mark per unfinished request. Empty if the device completes in order.
    completed: Box<[bool]>,
}

impl Order {
    /// For a device whose completions also finish every earlier request.
    pub(super) fn cumulative() -> Self {
        Self { next: 0, oldest: 0, completed: Box::new([]) }
    }

    /// For a device that completes each of at most `depth` requests, in any order.
    pub(super) fn individual(depth: u32) -> Self {
        let completed = vec![false; depth.next_power_of_two() as usize].into();
        Self { completed, ..Self::cumulative() }
    }

    pub(super) fn needs_every_completion(&self) -> bool {
        !self.completed.is_empty()
    }

    pub(super) fn issue(&mut self) -> u32 {
        let number = self.next;
        self.next = number.wrapping_add(1);
        number
    }

    /// How many unfinished requests precede this one, if it is unfinished itself.
    pub(super) fn position_of(&self, number: u32) -> Option<u32> {
        let before = number.wrapping_sub(self.oldest);
        (before < self.next.wrapping_sub(self.oldest)).then_some(before)
    }

    pub(super) fn retire(&mut self, number: u32) -> u32 {
        let before = self.oldest;
        if self.needs_every_completion() {
            let mask = self.completed.len() - 1;
            self.completed[number as usize & mask] = true;
            while std::mem::take(&mut self.completed[self.oldest as usize & mask]) {
                self.oldest = self.oldest.wrapping_add(1);
            }
        } else {
            self.oldest = number.wrapping_add(1);
        }
        self.oldest.wrapping_sub(before)
    }
}

#[cfg(test)]
mod tests {
    use super::Order;

    fn counts(order: Order, completions: &[usize]) -> Vec<u32> {
        let mut order = Order { next: u32::MAX - 1, oldest: u32::MAX - 1, ..order };
        let numbers = [(); 4].map(|()| order.issue());
        completions.iter().map(|&request| order.retire(numbers[request])).collect()
    }

    #[test]
    fn a_completion_covers_unsignalled_requests_across_the_wrap() {
        assert_eq!(counts(Order::cumulative(), &[2, 3]), [3, 1]);
    }

    #[test]
    fn an_overtaken_read_holds_back_later_requests_across_the_wrap() {
        assert_eq!(counts(Order::individual(4), &[0, 2, 3, 1]), [1, 0, 0, 3]);
        assert_eq!(counts(Order::individual(4), &[3, 2, 1, 0]), [0, 0, 0, 4]);
    }
}
