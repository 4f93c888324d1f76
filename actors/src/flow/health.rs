//! Whose fault a failure is. An outage must kill nothing, and a poison record must hold nobody up for long.

/// Keys that must fail for good in a row before the rules or the API are presumed broken.
pub const BROKEN_AFTER_KEYS: usize = 20;
/// Requests that must fail since the last success, with no evidence against them, to make an outage.
const DOWN_AFTER_REQUESTS: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Up,
    Down,
    /// It refuses every key.
    Broken,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The same request may succeed later.
    Transient,
    /// 429, which says nothing about the record.
    Throttled,
    /// Another 4xx, a redirect, a reply that is of no use, or a failed expression.
    Permanent,
}

impl Fault {
    pub fn of_status(status: u16) -> Self {
        match status {
            429 => Self::Throttled,
            401 | 403 | 408 | 409 | 421 | 425 | 500.. => Self::Transient,
            _ => Self::Permanent,
        }
    }
}

/// What is known of a request when it fails.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct History {
    /// Hashes of its key, and of what it asks.
    pub key: u64,
    pub request: u64,
    pub first_failed_us: Option<i64>,
    /// Its key has failed in the same way before, while others were served.
    pub is_suspect: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Judgement {
    /// The record dies at once.
    Refused,
    Retry {
        /// The time to keep as [`History::first_failed_us`], unless it was only throttled.
        failed_us: Option<i64>,
        /// It counts towards the endpoint's `attempts`.
        is_strike: bool,
        /// A request that was sent after its first failure has succeeded, and no other has begun to fail since the last
        /// success.
        is_own_fault: bool,
    },
}

/// The health of one call, or of the rules' expressions.
#[derive(Debug, Default)]
pub struct Health {
    /// When the most recently sent success was sent. A slow reply to an early request shows nothing about the present.
    served_us: i64,
    /// The requests that have failed since the last success with no evidence against them.
    unexplained: Vec<u64>,
    /// The keys that have failed for good since the last success.
    refused: Vec<u64>,
}

/// Adds `id` to a short list of distinct ones, unless that is full. Tells whether there was room.
fn note(ids: &mut Vec<u64>, id: u64, limit: usize) -> bool {
    let has_room = ids.len() < limit;
    if has_room && !ids.contains(&id) {
        ids.push(id);
    }
    has_room
}

impl Health {
    pub fn condition(&self) -> Condition {
        if self.refused.len() >= BROKEN_AFTER_KEYS {
            Condition::Broken
        } else if self.unexplained.len() >= DOWN_AFTER_REQUESTS {
            Condition::Down
        } else {
            Condition::Up
        }
    }

    /// Whether its latest requests have failed, even if too few for an outage.
    pub fn is_failing(&self) -> bool {
        !self.unexplained.is_empty()
    }

    pub fn has_served_since(&self, us: i64) -> bool {
        self.served_us > us
    }

    pub fn succeeded(&mut self, sent_us: i64) {
        self.served_us = self.served_us.max(sent_us);
        self.unexplained.clear();
        self.refused.clear();
    }

    pub fn failed(&mut self, history: History, fault: Fault, now_us: i64) -> Judgement {
        let is_suspect =
            history.is_suspect || history.first_failed_us.is_some_and(|first| self.has_served_since(first));
        if fault == Fault::Permanent && (is_suspect || note(&mut self.refused, history.key, BROKEN_AFTER_KEYS)) {
            return Judgement::Refused;
        }
        if fault == Fault::Throttled || (fault == Fault::Transient && !is_suspect) {
            note(&mut self.unexplained, history.key ^ history.request, DOWN_AFTER_REQUESTS);
        }
        let is_strike = fault == Fault::Transient && self.condition() == Condition::Up;
        let is_own_fault = is_strike && is_suspect && !self.is_failing();
        Judgement::Retry { failed_us: (fault != Fault::Throttled).then_some(now_us), is_strike, is_own_fault }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first(key: u64) -> History {
        History { key, ..History::default() }
    }

    fn again(key: u64, first_failed_us: i64) -> History {
        History { first_failed_us: Some(first_failed_us), ..first(key) }
    }

    fn is_own_fault(judgement: Judgement) -> bool {
        matches!(judgement, Judgement::Retry { is_own_fault: true, .. })
    }

    #[test]
    fn a_fault_is_a_records_own_only_after_a_later_request_has_succeeded() {
        let mut health = Health::default();
        assert!((1..100).all(|now| !is_own_fault(health.failed(again(1, 10), Fault::Transient, now))));
        health.succeeded(9);
        assert!(!is_own_fault(health.failed(again(1, 10), Fault::Transient, 100)));
        health.succeeded(11);
        assert!(is_own_fault(health.failed(again(1, 10), Fault::Transient, 101)));
    }

    #[test]
    fn a_429_is_nobodys_fault_and_starts_no_history() {
        let mut health = Health::default();
        health.succeeded(11);
        let judgement = health.failed(again(1, 10), Fault::Throttled, 12);
        assert_eq!(judgement, Judgement::Retry { failed_us: None, is_strike: false, is_own_fault: false });
    }

    #[test]
    fn an_outage_spares_suspects_too() {
        let (mut health, suspect) = (Health::default(), History { is_suspect: true, ..first(9) });
        (2..7).for_each(|key| _ = health.failed(first(key), Fault::Transient, 20));
        assert_eq!(health.condition(), Condition::Down);
        let judgement = health.failed(suspect, Fault::Transient, 21);
        assert_eq!(judgement, Judgement::Retry { failed_us: Some(21), is_strike: false, is_own_fault: false });
        health.succeeded(22);
        assert!(is_own_fault(health.failed(suspect, Fault::Transient, 23)));
    }

    #[test]
    fn twenty_refused_keys_in_a_row_break_the_call_until_one_gets_through() {
        let mut health = Health::default();
        let mut refuse = |history| health.failed(history, Fault::Permanent, 10) == Judgement::Refused;
        assert!((0..100).all(|_| refuse(first(0))) && (1..20).all(|key| refuse(first(key))));
        assert!(!refuse(first(20)) && refuse(History { is_suspect: true, ..first(21) }));
        assert_eq!(health.condition(), Condition::Broken);
        health.succeeded(11);
        assert!((20..100).all(|key| health.failed(again(key, 10), Fault::Permanent, 12) == Judgement::Refused));
        assert_eq!(health.condition(), Condition::Up);
    }
}
