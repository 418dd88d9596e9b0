//! Numbered objects in the caller's storage.

/// A number is not given out again at once, so that a stale one is noticed.
pub(crate) const GENERATIONS: u32 = 4;

/// Room for one object in a [`Tables`](crate::Tables) slice.
#[derive(Debug)]
pub struct Slot<T> {
    generation: u32,
    value: Option<T>,
}

impl<T> Slot<T> {
    /// An unused slot.
    pub const EMPTY: Self = Self { generation: 0, value: None };
}

#[derive(Debug)]
pub(crate) struct Table<'a, T> {
    slots: &'a mut [Slot<T>],
    first_number: u32,
    /// Every slot from here on is empty.
    end: usize,
    /// No slot before this one is empty.
    first_free: usize,
}

impl<'a, T> Table<'a, T> {
    pub(crate) fn new(slots: &'a mut [Slot<T>], first_number: u32) -> Self {
        Self { slots, first_number, end: 0, first_free: 0 }
    }

    pub(crate) fn insert(&mut self, make: impl FnOnce(u32) -> T) -> Option<u32> {
        let capacity = self.slots.len() as u32;
        let mut slots = self.slots.iter_mut().enumerate().skip(self.first_free);
        let (index, slot) = slots.find(|(_, slot)| slot.value.is_none())?;
        self.first_free = index + 1;
        let number = self.first_number + slot.generation * capacity + index as u32;
        slot.value = Some(make(number));
        self.end = self.end.max(index + 1);
        Some(number)
    }

    pub(crate) fn remove(&mut self, number: u32) -> Option<T> {
        let index = self.index_of(number)?;
        let value = self.recycle(number);
        self.slots[index].generation = (self.slots[index].generation + 1) % GENERATIONS;
        value
    }

    /// Removes an object, and keeps its very number for the next one, as mlx5 does with keys.
    pub(crate) fn recycle(&mut self, number: u32) -> Option<T> {
        let index = self.index_of(number)?;
        self.first_free = self.first_free.min(index);
        let value = self.slots[index].value.take();
        while self.end > 0 && self.slots[self.end - 1].value.is_none() {
            self.end -= 1;
        }
        value
    }

    /// Whether the number is one of this table's, in use or not.
    pub(crate) fn covers(&self, number: u32) -> bool {
        number.wrapping_sub(self.first_number) < self.slots.len() as u32 * GENERATIONS
    }

    fn index_of(&self, number: u32) -> Option<usize> {
        let (offset, capacity) = (number.checked_sub(self.first_number)?, self.slots.len() as u32);
        let index = offset.checked_rem(capacity)? as usize;
        let slot = &self.slots[index];
        (slot.value.is_some() && slot.generation == offset / capacity).then_some(index)
    }

    pub(crate) fn get(&self, number: u32) -> Option<&T> {
        self.slots[self.index_of(number)?].value.as_ref()
    }

    pub(crate) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.slots[self.index_of(number)?].value.as_mut()
    }

    pub(crate) fn end(&self) -> usize {
        self.end
    }

    pub(crate) fn at(&mut self, index: usize) -> Option<&mut T> {
        self.slots[index].value.as_mut()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots[..self.end].iter().filter_map(|slot| slot.value.as_ref())
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots[..self.end].iter_mut().filter_map(|slot| slot.value.as_mut())
    }
}
