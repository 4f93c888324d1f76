//! What goes wrong, and in which order.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde::Deserialize;

use super::KEYS;
use super::rig::Rig;
use crate::guarantees::history::{NEVER, OperationKind, Symptom, TroubleKind};
use crate::guarantees::job::{ENDPOINTS, key_name};
use crate::support::broker::Broker;
use crate::support::{eventually, wait_for};

/// Longer than a group's session and than the lease, so that a frozen instance loses its partitions.
const FREEZE: Duration = Duration::from_secs(8);
/// From the end of a fault until the group has settled and every instance is at work again.
const RECOVERY: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// SIGKILL, and another instance starts.
    Kill,
    /// SIGSTOP, and later SIGCONT. Other faults go on meanwhile.
    Freeze,
    /// SIGTERM, and another instance starts.
    Terminate,
    Join,
    Leave,
    /// By SIGKILL.
    BrokerRestart,
    /// By SIGKILL, with everything saved.
    RedisRestart,
    /// By SIGKILL, from a snapshot that lacks the latest writes.
    RedisRewind,
    /// The former primary goes on taking writes for a while.
    Failover,
    /// One of the two endpoints answers 503.
    ApiOutage,
    /// It does so for a tenth of the keys.
    PartialOutage,
    /// It answers 429 with `Retry-After`.
    SpentQuota,
    /// One key fails until the log has ended. The first such key is the hot one, and its calls hang.
    BrokenKey,
    RuleSwap,
    /// An operator erases a key, and refreshes another.
    Repair,
}

/// Faults are dealt from shuffled decks. A deck has one of each kind, and in a longer run more of the quick ones.
pub fn deck(count: usize) -> Vec<Fault> {
    use Fault::*;
    let of_servers = [Kill, Freeze, Terminate, Join, Leave, BrokerRestart, RedisRestart, RedisRewind, Failover];
    let each = of_servers.into_iter().chain([ApiOutage, PartialOutage, SpentQuota, BrokenKey, RuleSwap, Repair]);
    let more = [Kill, Kill, Kill, Freeze, Terminate, Terminate, RedisRestart, ApiOutage, RuleSwap];
    each.chain(more).take(count).collect()
}

pub fn deal(mut deck: Vec<Fault>, count: usize, rng: &mut Rng) -> Vec<Fault> {
    let shuffled = || {
        rng.shuffle(&mut deck);
        deck.clone()
    };
    std::iter::repeat_with(shuffled).flatten().take(count).collect()
}

impl Fault {
    pub fn inject(self, rig: &mut Rig, broker: &mut Broker, rng: &mut Rng) {
        use Fault::*;
        if matches!(self, ApiOutage | PartialOutage | SpentQuota | BrokenKey | RuleSwap | Repair) {
            return self.act(rig, broker, rng);
        }
        // From outside it cannot be told which partitions move. Another test looks at those that stay.
        let everyone = TroubleKind::Interruption { process: None, partitions: None };
        let trouble = rig.history().trouble(everyone, NEVER);
        self.act(rig, broker, rng);
        let mut history = rig.history();
        history.troubles[trouble].during.end =
            history.now() + RECOVERY + if self == Freeze { FREEZE } else { Duration::ZERO };
    }

    fn act(self, rig: &mut Rig, broker: &mut Broker, rng: &mut Rng) {
        let at = victim(rig, rng.fork());
        let (endpoint, length) = (rng.choice(ENDPOINTS).unwrap(), Duration::from_millis(rng.u64(500..5000)));
        let outage = |keys, symptom| TroubleKind::Outage { endpoint, keys, symptom };
        match self {
            Self::Kill => {
                rig.kill(at);
                rig.start_instance();
            }
            Self::Freeze => {
                rig.instances[at].process.signal("STOP");
                rig.instances[at].frozen_until = Some(Instant::now() + FREEZE);
            }
            Self::Terminate => {
                rig.terminate(at);
                rig.start_instance();
            }
            Self::Join => rig.start_instance(),
            Self::Leave => rig.terminate(at),
            Self::BrokerRestart => broker.restart(),
            Self::RedisRestart | Self::RedisRewind => {
                let primary = rig.redis.primary_index();
                let primary = &mut rig.redis.servers[primary];
                if self == Self::RedisRestart {
                    primary.run(&["CLIENT", "PAUSE", "60000", "WRITE"]);
                }
                primary.save();
                sleep(Duration::from_millis(rng.u64(200..1500)));
                primary.restart();
                eventually("Redis has loaded", || primary.info("loading").as_deref() == Some("0"));
            }
            Self::Failover => {
                eventually("the replica is in step", || {
                    rig.tend();
                    let replica = &rig.redis.servers[1 - rig.redis.primary_index()];
                    replica.info("master_link_status").as_deref() == Some("up")
                });
                rig.redis.fail_over();
            }
            Self::ApiOutage => _ = rig.history().trouble(outage(None, Symptom::Status(503)), length),
            Self::PartialOutage => {
                let keys = (0..KEYS).filter(|_| rng.u8(..10) == 0).collect();
                rig.history().trouble(outage(Some(keys), Symptom::Status(503)), length);
            }
            Self::SpentQuota => {
                _ = rig.history().trouble(outage(None, Symptom::Throttled(Duration::from_secs(2))), length)
            }
            Self::BrokenKey => {
                let mut history = rig.history();
                let is_first = history.troubles.iter().all(|trouble| trouble.during.end < NEVER);
                let (key, symptom) =
                    if is_first { (0, Symptom::Hang) } else { (rng.usize(..KEYS), Symptom::Status(500)) };
                history.trouble(outage(Some(vec![key]), symptom), NEVER);
            }
            Self::RuleSwap => _ = rig.swap_rules(at, rng),
            Self::Repair => {
                let [erased, refreshed] = [(); 2].map(|()| rng.usize(..KEYS));
                repair(rig, at, OperationKind::Erase(erased), "DELETE", &format!("/keys/{}", key_name(erased)));
                let path = format!("/keys/{}/refresh", key_name(refreshed));
                repair(rig, at, OperationKind::Refresh(refreshed), "POST", &path);
            }
        }
    }
}

fn repair(rig: &Rig, at: usize, kind: OperationKind, method: &str, path: &str) {
    let operation = rig.history().ask(kind);
    if rig.instances[at].process.call(method, path, "").status == 200 {
        rig.witness.catch_up();
        rig.history().confirm(operation);
    }
}

/// An instance that is awake and owns partitions, since a standby has nothing to lose.
fn victim(rig: &mut Rig, mut rng: Rng) -> usize {
    wait_for("an instance owns partitions", || {
        rig.tend();
        let awake = rig.instances.iter().enumerate().filter(|(_, instance)| instance.frozen_until.is_none());
        let owners = awake.filter(|(_, instance)| {
            let reply = instance.process.call("GET", "/status", "");
            reply.status == 200 && reply.json()["partitions"][0].is_object()
        });
        rng.choice(owners.map(|(at, _)| at).collect::<Vec<_>>())
    })
}
