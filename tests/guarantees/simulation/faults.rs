//! What goes wrong, with the trouble that each fault is allowed to cause.

use std::time::Duration;

use sluicebox_actors::memory::Contents;
use tokio::time::{Instant, timeout};

use super::rig::{REBALANCE, Rig};
use super::scenario::Faults;
use crate::guarantees::history::{NEVER, Symptom, TroubleKind};
use crate::guarantees::job::ENDPOINTS;

/// From the end of a fault until an instance has the lease or the partitions again.
pub const TAKEOVER: Duration = Duration::from_secs(7);

#[derive(Debug, Clone, Copy)]
enum Fault {
    Outage,
    /// For a share of the keys.
    PartialOutage,
    /// One key, often the hot one, fails until the log has ended.
    BrokenKey,
    /// So does a whole endpoint.
    BrokenEndpoint,
    SpentQuota,
    Rebalance,
    Join,
    Restart,
    Crash,
    Freeze,
    StoreOutage,
    LostTail,
}

#[derive(Default)]
pub struct Injector {
    /// What the store goes back to when it loses its tail.
    snapshot: Option<Contents>,
}

impl Injector {
    pub async fn inject(&mut self, rig: &Rig) {
        use Fault::*;
        let deck: [(Faults, &[Fault]); 3] = [
            (
                Faults::Apis,
                &[Outage, Outage, PartialOutage, PartialOutage, BrokenKey, BrokenKey, SpentQuota, BrokenEndpoint],
            ),
            (Faults::Operations, &[Rebalance, Rebalance, Rebalance, Join, Join, Restart, Restart]),
            (
                Faults::All,
                &[Crash, Crash, Crash, Crash, Freeze, Freeze, Freeze, StoreOutage, LostTail, LostTail, LostTail],
            ),
        ];
        let allowed = deck.iter().filter(|(from, _)| rig.scenario.faults >= *from).flat_map(|(_, faults)| *faults);
        let Some(&fault) = fastrand::choice(allowed.collect::<Vec<_>>()) else { return };

        let length = Duration::from_millis(fastrand::u64(..8000));
        let trouble = |kind, length| rig.world.lock().history.trouble(kind, length);
        let endpoint = fastrand::choice(ENDPOINTS).unwrap();
        let outage = |keys| TroubleKind::Outage { endpoint, symptom: symptom(&keys), keys };
        let keys = rig.scenario.traffic.keys;
        let at = fastrand::usize(..rig.processes.borrow().len());
        let victim = TroubleKind::Interruption { process: Some(rig.processes.borrow()[at].number), partitions: None };
        match fault {
            // With a short `retry_for`, a good record could die of these, which the model cannot foresee.
            Outage | PartialOutage | BrokenKey | BrokenEndpoint if rig.scenario.job.retry_for.is_some() => {}
            Outage => _ = trouble(outage(None), 2 * length),
            PartialOutage => {
                _ = trouble(outage(Some((0..keys).filter(|_| fastrand::u8(..3) == 0).collect())), 2 * length)
            }
            BrokenKey => _ = trouble(outage(Some(vec![fastrand::usize(..keys).min(fastrand::usize(..keys))])), NEVER),
            BrokenEndpoint => _ = trouble(outage(None), if fastrand::bool() { NEVER } else { length }),
            SpentQuota if rig.scenario.has_rate_limit => _ = trouble(TroubleKind::SpentQuota { endpoint }, 3 * length),
            SpentQuota => {}
            Rebalance => rig.rebalance().await,
            Join if rig.processes.borrow().len() < 3 => rig.start_process(),
            Join => {}
            Restart | Crash => {
                let stopping = trouble(victim, NEVER);
                if matches!(fault, Restart) {
                    let pipeline = rig.processes.borrow()[at].pipeline.clone();
                    let _ = timeout(Duration::from_secs(20), pipeline.stop()).await;
                }
                rig.processes.borrow_mut().remove(at);
                {
                    let history = &mut rig.world.lock().history;
                    history.troubles[stopping].during.end = history.now() + REBALANCE + TAKEOVER;
                }
                let left = rig.processes.borrow().len();
                (left..fastrand::usize(1..=3)).for_each(|_| rig.start_process());
                rig.rebalance().await;
            }
            Freeze => {
                trouble(victim, length + REBALANCE + TAKEOVER);
                rig.processes.borrow_mut()[at].frozen_until = Instant::now() + length;
                rig.rebalance().await;
            }
            StoreOutage => {
                trouble(TroubleKind::Interruption { process: None, partitions: None }, length + TAKEOVER);
                rig.world.lock().store_down_until = Instant::now() + length;
            }
            LostTail => self.lose_tail(rig),
        }
    }

    /// Takes a snapshot the first time, and goes back to it the second.
    fn lose_tail(&mut self, rig: &Rig) {
        let mut world = rig.world.lock();
        // A store that goes back to before the first position counts as emptied, which pauses the pipeline.
        if !rig.scenario.loses_tails || world.committed.is_empty() {
            return;
        }
        match self.snapshot.take() {
            None => self.snapshot = Some(world.store.snapshot()),
            Some(snapshot) => {
                world.store.restore(snapshot);
                let now = world.history.now();
                world.history.tail_lost(now, REBALANCE + TAKEOVER);
                world.look();
            }
        }
    }
}

fn symptom(keys: &Option<Vec<usize>>) -> Symptom {
    let mut symptoms =
        vec![Symptom::Status(500), Symptom::Status(503), Symptom::Status(409), Symptom::Hang, Symptom::Closed];
    if keys.is_none() {
        // These concern the whole endpoint, whichever key meets them.
        symptoms.extend([Symptom::Throttled(Duration::from_secs(2)), Symptom::Unreachable]);
    }
    fastrand::choice(symptoms).unwrap()
}
