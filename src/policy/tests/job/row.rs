//! A map for numbers that are put in rising order and mostly taken in it. With a tree in its place,
//! the simulation would spend most of its time there.

use std::collections::VecDeque;

pub struct Row<T> {
    first: u64,
    values: VecDeque<Option<T>>,
    pub count: u64,
}

impl<T> Row<T> {
    pub fn new() -> Self {
        Self { first: 0, values: VecDeque::new(), count: 0 }
    }

    /// The least number that may be put.
    pub fn end(&self) -> u64 {
        self.first + self.values.len() as u64
    }

    pub fn put(&mut self, number: u64, value: T) {
        assert!(number >= self.end(), "promise 3: {number} is asked for twice");
        self.values.resize_with((number - self.first) as usize, || None);
        self.values.push_back(Some(value));
        self.count += 1;
    }

    pub fn get(&mut self, number: u64) -> Option<&mut T> {
        self.place(number)?.as_mut()
    }

    pub fn take(&mut self, number: u64) -> Option<T> {
        let value = self.place(number)?.take()?;
        while self.values.front().is_some_and(Option::is_none) {
            self.values.pop_front();
            self.first += 1;
        }
        self.count -= 1;
        Some(value)
    }

    fn place(&mut self, number: u64) -> Option<&mut Option<T>> {
        self.values.get_mut(number.checked_sub(self.first)? as usize)
    }
}
