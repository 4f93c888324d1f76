//! Whose fault a failure is. An outage must kill nothing, and a poison record must hold nobody up for long.

/// Keys that must fail for good in a row before the rules or the API are presumed broken.
pub const BROKEN_AFTER_KEYS: usize = 20;
/// Requests that must fail since the last success, with no evidence against them, to make an outage.
const DOWN_AFTER_REQUESTS: u32 = 5;

/// The keys that have failed for good since anything last got through.
#[derive(Debug, Default)]
pub struct Streak(Vec<u64>);

impl Streak {
    pub fn is_broken(&self) -> bool {
        self.0.len() >= BROKEN_AFTER_KEYS
    }

    /// Counts a failure of `key`, and tells whether the record may die of it.
    pub fn admits(&mut self, key: u64) -> bool {
        if self.is_broken() {
            return false;
        }
        if !self.0.contains(&key) {
            self.0.push(key);
        }
        true
    }

    pub fn reset(&mut self) {
        self.0.clear();
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Up,
    Down,
    Broken,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// No connection, a time-out, 401, 403, 408 or 5xx.
    Transient,
    /// 429, which says nothing about the record.
    Throttled,
    /// Another 4xx, a redirect, or a request or reply that is too large.
    Permanent,
    /// A success whose body the rules cannot use. It fails every record of a batch.
    Unusable,
}

impl Fault {
    pub fn of_status(status: u16) -> Self {
        match status {
            429 => Self::Throttled,
            401 | 403 | 408 | 500.. => Self::Transient,
            _ => Self::Permanent,
        }
    }
}

/// One request's history, over all its attempts.
#[derive(Debug, Clone)]
pub struct RetryState {
    key: u64,
    /// A batch of several that fails is split, so its failure need not be proven and counts against no key.
    records: usize,
    /// Failures left before it may die.
    lives: u32,
    poison: bool,
    is_tried: bool,
    /// Not counting a 429.
    first_failed_at: Option<u64>,
    /// The success after which it was counted towards an outage.
    counted_after: Option<u64>,
}

impl RetryState {
    pub fn new(key: u64, records: usize, attempts: u32, poison: bool) -> Self {
        Self {
            key,
            records,
            is_tried: poison,
            lives: if poison { 1 } else { attempts },
            poison,
            first_failed_at: None,
            counted_after: None,
        }
    }

    pub fn is_untried(&self) -> bool {
        !self.is_tried
    }
}

/// One call's health. Time is a count of the attempts sent.
#[derive(Debug, Default)]
pub struct Health {
    clock: u64,
    successes: u64,
    /// When the most recently sent success was sent. A slow reply to an early request shows nothing about the present.
    served_at: u64,
    /// Requests that failed since the last success with no evidence against them.
    unexplained: u32,
    streak: Streak,
}

impl Health {
    pub fn condition(&self) -> Condition {
        if self.streak.is_broken() {
            Condition::Broken
        } else if self.unexplained >= DOWN_AFTER_REQUESTS {
            Condition::Down
        } else {
            Condition::Up
        }
    }

    /// Notes an attempt, and returns its time.
    pub fn send(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn succeeded(&mut self, sent_at: u64) {
        self.successes += 1;
        self.served_at = self.served_at.max(sent_at);
        self.unexplained = 0;
        self.streak.reset();
    }

    /// Tells whether the request dies of this failure, rather than being tried again.
    pub fn failed(&mut self, retry: &mut RetryState, fault: Fault) -> bool {
        retry.is_tried = true;
        let evidence = fault != Fault::Throttled && self.served_at > *retry.first_failed_at.get_or_insert(self.clock);
        match fault {
            Fault::Permanent if retry.records > 1 => return true,
            Fault::Permanent | Fault::Unusable => {
                let keys =
                    (0..retry.records.min(BROKEN_AFTER_KEYS) as u64).map(|number| retry.key.wrapping_add(number));
                return evidence || keys.filter(|&key| self.streak.admits(key)).count() > 0;
            }
            Fault::Transient | Fault::Throttled => {}
        }
        let suspect = evidence || retry.poison;
        if (!suspect || fault == Fault::Throttled)
            && retry.counted_after.replace(self.successes) != Some(self.successes)
        {
            self.unexplained += 1;
        }
        if fault == Fault::Transient && self.condition() == Condition::Up {
            retry.lives = retry.lives.saturating_sub(1);
        }
        let is_guilty =
            if retry.records > 1 { self.condition() == Condition::Up } else { suspect && self.unexplained == 0 };
        fault == Fault::Transient && retry.lives == 0 && is_guilty
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fail(health: &mut Health, retry: &mut RetryState, fault: Fault) -> bool {
        health.send();
        health.failed(retry, fault)
    }

    fn serve(health: &mut Health) {
        let sent_at = health.send();
        health.succeeded(sent_at);
    }

    #[test]
    fn a_record_dies_after_its_attempts_only_with_evidence() {
        let (mut health, mut retry) = (Health::default(), RetryState::new(1, 1, 3, false));
        assert!(!fail(&mut health, &mut retry, Fault::Transient));
        serve(&mut health);
        assert!(!fail(&mut health, &mut retry, Fault::Transient));
        assert!(fail(&mut health, &mut retry, Fault::Transient));

        let mut alone = RetryState::new(2, 1, 3, false);
        assert!((0..100).all(|_| !fail(&mut health, &mut alone, Fault::Transient)));
    }

    #[test]
    fn a_slow_reply_from_before_the_failure_and_a_429_are_no_evidence() {
        let (mut health, mut retry) = (Health::default(), RetryState::new(1, 1, 2, false));
        let early = health.send();
        fail(&mut health, &mut retry, Fault::Transient);
        health.succeeded(early);
        assert!((0..10).all(|_| !fail(&mut health, &mut retry, Fault::Transient)));
        for _ in 0..10 {
            serve(&mut health);
            assert!(!fail(&mut health, &mut retry, Fault::Throttled));
        }
    }

    #[test]
    fn a_success_after_a_429_is_no_evidence_in_a_later_outage() {
        let (mut health, mut retry) = (Health::default(), RetryState::new(1, 1, 2, false));
        fail(&mut health, &mut retry, Fault::Throttled);
        serve(&mut health);
        assert!((0..10).all(|_| !fail(&mut health, &mut retry, Fault::Transient)));
    }

    #[test]
    fn an_outage_spares_suspects_and_poison_keys_too() {
        let (mut health, mut suspect) = (Health::default(), RetryState::new(1, 1, 2, false));
        fail(&mut health, &mut suspect, Fault::Transient);
        serve(&mut health);
        for key in 2..7 {
            fail(&mut health, &mut RetryState::new(key, 1, 2, false), Fault::Transient);
        }
        assert_eq!(health.condition(), Condition::Down);
        assert!((0..10).all(|_| !fail(&mut health, &mut suspect, Fault::Transient)));
        assert!(!fail(&mut health, &mut RetryState::new(9, 1, 5, true), Fault::Transient));
        serve(&mut health);
        assert_eq!(health.condition(), Condition::Up);
        assert!(fail(&mut health, &mut RetryState::new(9, 1, 5, true), Fault::Transient));
    }

    #[test]
    fn twenty_refused_keys_in_a_row_break_the_call_until_one_gets_through() {
        let mut health = Health::default();
        let refuse = |health: &mut Health, key| fail(health, &mut RetryState::new(key, 1, 5, false), Fault::Permanent);
        assert!((0..100).all(|_| refuse(&mut health, 0)) && (1..20).all(|key| refuse(&mut health, key)));
        let mut waiting = RetryState::new(20, 1, 5, false);
        assert!(!fail(&mut health, &mut waiting, Fault::Permanent));
        assert_eq!(health.condition(), Condition::Broken);
        serve(&mut health);
        assert!(fail(&mut health, &mut waiting, Fault::Permanent));
    }
}
