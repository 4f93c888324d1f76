//! A key's jobs, in order.
//!
//! The first ones may be **parked**: they have given their place in the budget back, and are stored as pending with the
//! key's next save. The source still holds the others. Of a long queue only the two ends are in memory.

use std::collections::VecDeque;
use std::ops::Range;

use super::job::Job;
use super::stored::{QueueOp, encode_job};

/// How many stored jobs are loaded at once.
pub const PAGE: u64 = 256;

#[derive(Debug, Default)]
pub struct Queue {
    /// Those in memory, by number.
    jobs: VecDeque<Job>,
    numbers: Range<u64>,
    /// The number of the first job that is not parked.
    parked_below: u64,
    /// The numbers that the store has entries for, once the last save has landed.
    stored: Range<u64>,
    /// The jobs below this number were saved before the last checkpoint, and so can be loaded again.
    durable_below: u64,
    /// The size of the stored entries.
    pub(super) stored_bytes: u64,
    /// An operator has given up on the calls of the jobs below this number.
    pub(super) abandoned_below: u64,
    /// Roughly what the jobs in memory hold, but for the first one.
    waiting_bytes: usize,
}

impl Queue {
    /// A stored queue, of which nothing is loaded yet.
    pub(super) fn stored(numbers: Range<u64>, stored_bytes: u64, abandoned_below: u64) -> Self {
        let (parked_below, durable_below, stored) = (numbers.end, numbers.end, numbers.clone());
        Self { numbers, parked_below, stored, durable_below, stored_bytes, abandoned_below, ..Self::default() }
    }

    pub fn len(&self) -> u64 {
        self.numbers.end - self.numbers.start
    }

    pub fn is_empty(&self) -> bool {
        self.numbers.is_empty()
    }

    pub fn numbers(&self) -> Range<u64> {
        self.numbers.clone()
    }

    pub fn parked(&self) -> Range<u64> {
        self.numbers.start..self.parked_below.max(self.numbers.start)
    }

    pub fn is_parked(&self, job: &Job) -> bool {
        job.number < self.parked_below
    }

    pub fn has_unparked(&self) -> bool {
        self.parked().end < self.numbers.end
    }

    /// Whether a job that is not parked stands for something that nothing else remembers. Only the two ends can.
    pub(super) fn must_be_parked(&self) -> bool {
        let ends = [self.parked().end, self.numbers.end.wrapping_sub(1)];
        ends.into_iter().any(|number| self.get(number).is_some_and(|job| job.admission.is_released))
    }

    pub(super) fn has_running_calls(&self) -> bool {
        self.jobs.iter().any(|job| job.calls.running > 0)
    }

    /// Whether the newest job has a place in the budget, which it keeps until all are finished or parked.
    pub fn holds_id(&self) -> bool {
        self.jobs.back().is_some_and(|newest| !newest.admission.ids.is_empty())
    }

    fn position(&self, number: u64) -> Result<usize, usize> {
        self.jobs.binary_search_by_key(&number, |job| job.number)
    }

    /// `None` if there is no such job, or it is not in memory.
    pub fn get(&self, number: u64) -> Option<&Job> {
        self.jobs.get(self.position(number).ok()?)
    }

    pub(super) fn get_mut(&mut self, number: u64) -> Option<&mut Job> {
        self.position(number).ok().and_then(|at| self.jobs.get_mut(at))
    }

    pub fn front(&self) -> Option<&Job> {
        self.jobs.front().filter(|job| job.number == self.numbers.start)
    }

    pub(super) fn back_mut(&mut self) -> Option<&mut Job> {
        self.jobs.back_mut().filter(|job| job.number + 1 == self.numbers.end)
    }

    pub(super) fn in_memory(&mut self) -> impl Iterator<Item = &mut Job> {
        self.jobs.iter_mut()
    }

    /// Gives `job` the next number. It must then be [put](Queue::put) or [finished](Queue::finish).
    pub(super) fn number(&mut self, job: &mut Job) {
        job.number = self.numbers.end;
        self.numbers.end += 1;
    }

    /// Takes a job out to work on it. It must then be put back or finished.
    pub(super) fn take(&mut self, number: u64) -> Option<Job> {
        let job = self.jobs.remove(self.position(number).ok()?)?;
        self.waiting_bytes -= waiting_bytes(&job);
        Some(job)
    }

    pub(super) fn put(&mut self, job: Job) {
        // Thousands of keys each queue a record or two, and a queue left to itself makes room for four.
        if self.jobs.len() < 4 {
            self.jobs.reserve_exact(1);
        }
        self.waiting_bytes += waiting_bytes(&job);
        let (Ok(at) | Err(at)) = self.position(job.number);
        self.jobs.insert(at, job);
    }

    /// Notes that `job`, which was the first, is gone.
    pub(super) fn finish(&mut self, job: &Job) {
        self.numbers.start = job.number + 1;
        self.stored_bytes = self.stored_bytes.saturating_sub(job.stored_bytes);
        if self.is_empty() {
            self.jobs = VecDeque::new();
        }
    }

    /// Closes the gap that `old` leaves. It was the first job or the last but one, and `new` the one after it.
    pub(super) fn replace(&mut self, old: &Job, new: &mut Job) {
        self.stored_bytes = self.stored_bytes.saturating_sub(old.stored_bytes);
        new.is_dirty = true;
        if new.number + 1 == self.numbers.end {
            // It takes the old one's number, and with it the old one's entry in the store.
            let is_parked = self.is_parked(new);
            new.number = old.number;
            self.numbers.end -= 1;
            self.parked_below = self.parked_below.min(new.number + u64::from(is_parked));
        } else {
            self.numbers.start = new.number;
        }
    }

    /// Empties the queue, and gives the jobs that were in memory.
    pub(super) fn discard(&mut self) -> VecDeque<Job> {
        self.numbers.start = self.numbers.end;
        (self.stored_bytes, self.waiting_bytes) = (0, 0);
        std::mem::take(&mut self.jobs)
    }

    /// Parks every job, and gives those that were not parked before.
    pub(super) fn park(&mut self) -> impl Iterator<Item = &mut Job> {
        let first = std::mem::replace(&mut self.parked_below, self.numbers.end);
        let (Ok(at) | Err(at)) = self.position(first);
        self.jobs.range_mut(at..)
    }

    /// The stored jobs that should be loaded now, if the first page is not all in memory.
    pub fn wanted_page(&self) -> Option<Range<u64>> {
        let parked = self.parked();
        if self.jobs.len() as u64 == self.len() {
            return None;
        }
        let loaded =
            self.jobs.iter().zip(parked.clone()).take(PAGE as usize).take_while(|(job, number)| job.number == *number);
        let loaded_bytes = || self.waiting_bytes > 1 << 20 && self.front().is_some();
        let from = parked.start + loaded.count() as u64;
        let next_in_memory = self.jobs.iter().map(|job| job.number).find(|number| *number > from);
        let to = next_in_memory.unwrap_or(parked.end).min(from + PAGE);
        (from < to && from - parked.start < PAGE / 2 && !loaded_bytes()).then_some(from..to)
    }

    /// Takes in loaded jobs, unless they have gone meanwhile.
    pub fn load(&mut self, page: Vec<Job>) {
        for job in page {
            if self.numbers.contains(&job.number) && self.position(job.number).is_err() {
                self.put(job);
            }
        }
    }

    /// At a checkpoint: forgets the jobs that are far from their turn, and can be loaded again. Tells whether the next
    /// checkpoint may forget more.
    pub(super) fn shed(&mut self) -> bool {
        let spare = self.numbers.start + 2 * PAGE..std::mem::replace(&mut self.durable_below, self.stored.end);
        let (mut freed, last) = (0, self.numbers.end.saturating_sub(1));
        self.jobs.retain(|job| {
            let goes = spare.contains(&job.number) && job.number != last && !job.is_dirty && job.calls.running == 0;
            freed += if goes { waiting_bytes(job) } else { 0 };
            !goes
        });
        self.waiting_bytes -= freed;
        spare.end < self.stored.end && spare.start < self.stored.end
    }

    /// What brings the stored queue up to date. `on_first_save` sees each job whose record it stores for the first time.
    pub(super) fn save(&mut self, keeps_previous: bool, mut on_first_save: impl FnMut(&mut Job)) -> Vec<QueueOp> {
        let (parked, mut ops) = (self.parked(), Vec::new());
        if parked.is_empty() || parked.start >= self.stored.end {
            ops.extend((!self.stored.is_empty()).then_some(QueueOp::Clear));
        } else {
            ops.extend((self.stored.start..parked.start).chain(parked.end..self.stored.end).map(QueueOp::Remove));
        }
        for job in self.jobs.iter_mut().take_while(|job| job.number < parked.end).filter(|job| job.is_dirty) {
            let entry = encode_job(job, keeps_previous);
            self.stored_bytes = self.stored_bytes.saturating_sub(job.stored_bytes) + entry.len() as u64;
            if !job.is_stored {
                on_first_save(job);
            }
            (job.stored_bytes, job.is_stored, job.is_dirty) = (entry.len() as u64, true, false);
            ops.push(QueueOp::Put(job.number, entry));
        }
        self.stored = parked;
        ops
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.waiting_bytes + self.front().map_or(0, |front| front.size_bytes() - waiting_bytes(front))
    }
}

fn waiting_bytes(job: &Job) -> usize {
    size_of::<Job>() + job.record.size_bytes()
}
