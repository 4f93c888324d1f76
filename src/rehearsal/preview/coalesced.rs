//! The calls that records make when they coalesce, which depends on how fast they come. The real engine finds that out,
//! on virtual time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use sluicebox_actors::port::{Batch, Clock, Message};
use sluicebox_actors::rules::spec::{Invalid, RulesSpec};
use sluicebox_actors::settings::Settings;
use tokio::time::{Instant, sleep, sleep_until};

use super::distinct_answer;
use crate::rehearsal::Rehearsal;
use crate::rehearsal::stand_ins::Script;
use crate::rehearsal::time::VirtualTime;
use crate::watch::finished;

/// Each virtual second costs some work, so all times are scaled down until no `debounce` is longer than this.
const LONGEST_DEBOUNCE: Duration = Duration::from_secs(3);
/// After a silence of this length no record waits any more.
const LONGEST_GAP: Duration = Duration::from_secs(4);
const AMPLE_BYTES: u64 = 1 << 40;
const POLL: Duration = Duration::from_millis(100);
/// Records that have had no outcome for this long are held back for good.
const PATIENCE: Duration = Duration::from_secs(60);

/// How often each call is made.
pub type Made = BTreeMap<String, u64>;

/// Every record arrives before any call is answered. `settings` has the rules without answers.
pub async fn as_backlog(mut settings: Settings, messages: &[Message]) -> Result<Made, Invalid> {
    settings.rules.calls.values_mut().for_each(|call| call.debounce = Some(LONGEST_DEBOUNCE));
    play(settings, messages, |_| Duration::ZERO).await
}

/// The records come at the pace of their timestamps, under the `debounce` of `real`, and are answered at once.
pub async fn as_published(mut settings: Settings, real: &RulesSpec, messages: &[Message]) -> Result<Made, Invalid> {
    let longest = real.calls.values().filter_map(|call| call.debounce).max().unwrap_or_default();
    let scale = LONGEST_DEBOUNCE.div_duration_f64(longest).min(1.0);
    for (call, real) in settings.rules.calls.values_mut().zip(real.calls.values()) {
        call.debounce = real.debounce.map(|debounce| debounce.mul_f64(scale));
    }
    play(settings, messages, |gap| gap.mul_f64(scale).min(LONGEST_GAP)).await
}

/// `pace` turns the time between two records' timestamps into the time between their arrivals.
async fn play(
    mut settings: Settings,
    messages: &[Message],
    pace: impl Fn(Duration) -> Duration,
) -> Result<Made, Invalid> {
    let _time = VirtualTime::begin();
    settings.rules.coalesce = Some(true);
    (settings.clock, settings.state_ttl) = (Clock::starting_at(Utc::now()), None);
    // The records are in memory already, and none may be held back until an earlier one's call is made.
    let limits = &mut settings.limits;
    (limits.max_keys, limits.max_records) = (messages.len() + 1, messages.len() + 1);
    (limits.max_buffer.0, limits.max_pending.0) = (AMPLE_BYTES, AMPLE_BYTES);
    let (source, batches) = Script::open(false);
    let answerer = Arc::new(|_: &str, request: &_| Ok(distinct_answer(request)));
    let rehearsal = Rehearsal::start(settings, source, answerer, Vec::new())?;
    rehearsal.started().await;

    let (mut arrival, mut latest_us) = (Instant::now(), None::<i64>);
    for message in messages {
        let timestamp_us = message.origin.timestamp_us.max(latest_us.unwrap_or(i64::MIN));
        let gap_us = latest_us.replace(timestamp_us).map_or(0, |before_us| timestamp_us.abs_diff(before_us));
        arrival += pace(Duration::from_micros(gap_us));
        if arrival > Instant::now() {
            sleep_until(arrival).await;
        }
        let _ = batches.send(Batch { messages: vec![message.clone()], ..Batch::default() }).await;
    }
    let (mut count, mut since) = (0, Instant::now());
    while count < messages.len() as u64 && since.elapsed() < PATIENCE {
        sleep(POLL).await;
        let now = finished(&rehearsal.pipeline.status());
        if now > count {
            (count, since) = (now, Instant::now());
        }
    }
    rehearsal.pipeline.stop().await;
    Ok(rehearsal.pipeline.status().calls.into_iter().map(|(name, call)| (name, call.made)).collect())
}
