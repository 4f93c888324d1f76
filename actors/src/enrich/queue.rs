//! Queues this thread's requests until the endpoint has a free permit. A queued request has no task, which keeps it small.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::StartCall;
use crate::state::effects::Priority;

/// What goes out in one HTTP request: one call, or the items of a batch.
pub(super) type Items = SmallVec<[Box<StartCall>; 1]>;

#[derive(Default)]
pub(super) struct RequestQueue {
    /// One for all unbatched calls, and one for each batched call and size of batch.
    lines: Vec<Line>,
    pushed: u64,
}

struct Line {
    /// The batched call, by its address under one version of the rules, and how many items share a request.
    batch: Option<(usize, usize)>,
    entries: Entries,
    bytes: usize,
    /// When it stops waiting for a batch to fill.
    gathers_until: Option<Instant>,
}

struct Entry {
    order: (Priority, u64),
    call: Box<StartCall>,
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.order == other.order
    }
}

impl Eq for Entry {}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The lowest order is the heap's greatest.
impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        other.order.cmp(&self.order)
    }
}

/// A priority queue for entries that mostly come in order. Those pass the heap by, where each would move a dozen others.
#[derive(Default)]
struct Entries {
    in_order: VecDeque<Entry>,
    others: BinaryHeap<Entry>,
    /// The length at which cancelled calls are next taken out.
    sweep_at: usize,
}

impl Entries {
    fn len(&self) -> usize {
        self.in_order.len() + self.others.len()
    }

    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn push(&mut self, entry: Entry) {
        match self.in_order.back() {
            Some(last) if entry.order < last.order => self.others.push(entry),
            _ => self.in_order.push_back(entry),
        }
    }

    fn peek(&self) -> Option<&Entry> {
        self.in_order.front().max(self.others.peek())
    }

    fn pop(&mut self) -> Option<Entry> {
        if self.in_order.front() > self.others.peek() { self.in_order.pop_front() } else { self.others.pop() }
    }

    /// Drops the cancelled calls, and returns the bytes of the others.
    fn sweep(&mut self) -> usize {
        self.in_order.retain(|entry| !entry.call.progress.is_cancelled());
        self.others.retain(|entry| !entry.call.progress.is_cancelled());
        self.sweep_at = self.sweep_at.max(self.len() + self.len() / 2 + 16);
        self.in_order.iter().chain(&self.others).map(|entry| entry.call.body_bytes()).sum()
    }
}

impl Line {
    fn max_items(&self) -> usize {
        self.batch.map_or(1, |(_, max_items)| max_items)
    }

    fn max_bytes(&self) -> usize {
        let Some(live) = self.entries.peek().map(|first| &first.call.live) else { return 0 };
        live.call.batch.as_ref().map_or(0, |batch| batch.max_bytes.min(live.too_large_bytes.load(Relaxed) / 4 * 3))
    }

    fn is_ready(&self) -> bool {
        let is_full = || self.entries.len() >= self.max_items() || self.bytes > self.max_bytes();
        !self.entries.is_empty() && (is_full() || self.gathers_until.is_none_or(|until| until <= Instant::now()))
    }

    fn pop(&mut self) -> Option<Box<StartCall>> {
        let call = self.entries.pop()?.call;
        self.bytes -= call.body_bytes();
        Some(call)
    }
}

impl RequestQueue {
    /// `max_items` bounds the batch that the call may go in.
    pub fn push(&mut self, call: Box<StartCall>, max_items: usize) {
        let settings = call.live.call.batch.as_ref();
        let batch = settings.map(|_| (Arc::as_ptr(&call.live) as usize, max_items));
        self.lines.retain(|line| !line.entries.is_empty() || line.batch.is_none());
        let at = self.lines.iter().position(|line| line.batch == batch).unwrap_or_else(|| {
            // The parts of a batch that was split have waited already.
            let gathers_until =
                settings.filter(|batch| max_items == batch.max_items).map(|batch| Instant::now() + batch.wait);
            self.lines.push(Line { batch, entries: Entries::default(), bytes: 0, gathers_until });
            self.lines.len() - 1
        });
        let line = &mut self.lines[at];
        // A queue that stands still must not fill with cancelled calls.
        if line.entries.len() >= line.entries.sweep_at {
            line.bytes = line.entries.sweep();
        }
        self.pushed += 1;
        line.bytes += call.body_bytes();
        line.entries.push(Entry { order: (call.request.priority, self.pushed), call });
    }

    pub fn is_ready(&self) -> bool {
        self.lines.iter().any(Line::is_ready)
    }

    /// When the first batch that is not full stops waiting for more.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.lines.iter().filter(|line| !line.entries.is_empty()).filter_map(|line| line.gathers_until).min()
    }

    /// The calls of the most urgent request that is ready. `admit` sees each call that is still wanted, and may end it.
    pub fn pop(&mut self, admit: impl Fn(Box<StartCall>) -> Option<Box<StartCall>>) -> Option<Items> {
        loop {
            let ready = self.lines.iter_mut().filter(|line| line.is_ready());
            let line = ready.min_by_key(|line| line.entries.peek().map(|first| first.order))?;
            let (mut items, mut room) = (Items::new(), line.max_bytes());
            while items.len() < line.max_items() {
                let fits = |next: &Entry| items.is_empty() || next.call.body_bytes() <= room;
                let Some(call) = line.entries.peek().is_some_and(fits).then(|| line.pop()).flatten() else { break };
                if let Some(call) = Some(call).filter(|call| !call.progress.is_cancelled()).and_then(&admit) {
                    room = room.saturating_sub(call.body_bytes());
                    items.push(call);
                }
            }
            if !items.is_empty() {
                return Some(items);
            }
        }
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Box<StartCall>> + use<> {
        std::mem::take(&mut self.lines).into_iter().flat_map(|mut line| std::iter::from_fn(move || line.pop()))
    }
}
