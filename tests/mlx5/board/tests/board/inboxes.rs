//! The demultiplexer's tables, against the same thing in plain collections.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Deref, DerefMut};

use immring_core::demux::{Inboxes, Table};
use immring_core::provider::{Completion, CompletionQueue, Event, Fault};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

struct Growing<T>(Vec<T>);

impl<T> Deref for Growing<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Growing<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Table<T> for Growing<T> {
    fn grow(&mut self, empty: fn() -> T) {
        self.0.push(empty());
    }
}

struct Once(Option<Completion>);

unsafe impl CompletionQueue for Once {
    fn poll(&mut self) -> Option<Completion> {
        self.0.take()
    }

    fn arm(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

#[test]
fn any_order_of_calls_keeps_each_completion_with_its_inbox() {
    let mut random = SmallRng::seed_from_u64(1);
    let mut inboxes = Inboxes::new(Growing(Vec::new()), Growing(Vec::new()));
    let mut open = BTreeMap::<usize, VecDeque<Completion>>::new();
    let (mut routes, mut listed) = (BTreeMap::new(), VecDeque::new());
    let mut delivered = 0;
    for serial in 0..30_000 {
        let index = random.random_range(0..24u32) as usize;
        // Some of these differ in their source alone, and some have the same hash.
        let route @ (source, number) = (random.random_range(0..3), random.random_range(0..8));
        match random.random_range(0..12) {
            0 if open.len() < 20 => {
                assert!(open.insert(inboxes.open(()).unwrap(), VecDeque::new()).is_none());
            }
            1 if random.random() => {
                inboxes.close(index);
                open.remove(&index);
                routes.retain(|_, to| *to != index);
            }
            2..4 => {
                inboxes.route(index, source, number);
                if open.contains_key(&index) {
                    routes.retain(|_, to| *to != index);
                    routes.insert(route, index);
                }
            }
            4..8 => {
                let completion = Completion { queue: number, event: Event::Received(serial) };
                assert!(inboxes.sort(source, &mut Once(Some(completion)), |()| true));
                let to = routes.get(&route).copied();
                assert_eq!(inboxes.take_stray(), to.is_none().then_some(completion));
                to.iter().for_each(|to| open.get_mut(to).unwrap().push_back(completion));
                listed.extend(to.filter(|to| !listed.contains(to)));
            }
            8 => {
                let expected = listed.pop_front().map(|it| (it, open.get(&it).map(|_| &())));
                assert_eq!(inboxes.next_listed(), expected);
            }
            _ => {
                let expected = open.get_mut(&index).and_then(VecDeque::pop_front);
                assert_eq!(inboxes.is_empty(index), expected.is_none());
                assert_eq!(inboxes.take(index), expected);
                delivered += usize::from(expected.is_some());
            }
        }
        assert_eq!(inboxes.find(source, number), routes.get(&route).copied());
    }
    assert!(delivered > 2000, "only {delivered} completions were delivered");
}
