//! Holding a record back while the rules are presumed broken.

use std::time::Duration;

use actix::prelude::*;
use tokio::time::timeout;

use super::Key;
use super::work::Work;
use crate::rules::decide::{Change, Decision};

/// How often a record that waits on broken rules offers to be the probe.
const HELD_RECHECK: Duration = Duration::from_secs(2);

impl Key {
    /// A failed expression kills its record at once, unless so many have failed that the rules are presumed broken.
    #[inline]
    pub(super) fn must_hold(&mut self, work: &mut Work, decision: &Decision, ctx: &mut Context<Self>) -> bool {
        let Decision::Verdict(verdict) = decision else { return false };
        // A repeat evaluates nothing, and so proves nothing.
        if matches!(verdict.change, Change::Replace { settled: true, .. }) {
            self.ruleset.breaker.got_through();
        }
        let Some(death) = verdict.death.as_ref().filter(|death| death.by_expression) else { return false };
        let hash = self.hash(&work.job.input);
        if !work.answers.is_empty() {
            // An answer may be what it failed on.
            self.context.shared.cache.forget(hash);
        }
        let is_excused = work.is_abandoned || work.is_released;
        let Some(mut released) = (!is_excused).then(|| self.ruleset.breaker.hold(hash, &death.cause)).flatten() else {
            return false;
        };
        let number = self.head;
        let wait = async move { matches!(timeout(HELD_RECHECK, released.changed()).await, Ok(Ok(()))) };
        let wait = wait.into_actor(self).map(move |got_through, key, ctx| {
            let Some(work) = key.queue.front_mut().filter(|work| key.head == number && work.held.is_some()) else {
                return;
            };
            (work.is_released, work.held) = (got_through, None);
            // The API may have recovered: one record asks again to find out, and the others once it has.
            if got_through || (!work.answers.is_empty() && key.ruleset.breaker.may_probe()) {
                work.answers.clear();
            }
            key.advance(ctx);
        });
        work.held = Some(Box::new((ctx.spawn(wait), death.cause.clone())));
        true
    }
}
