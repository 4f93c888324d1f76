//! The way to the primary, or to a Cluster: found on first use, and found again whenever it is in doubt.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::select_ok;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, Slot, SlotAddr};
use redis::{Arg, Cmd, FromRedisValue, Pipeline, RedisResult, Value, from_redis_value_ref};
use sluicebox_actors::port::{PortResult, Unavailable};
use sluicebox_actors::rules::spec::Invalid;
use sluicebox_actors::secret::Redactor;
use tokio::time::{sleep, timeout};

use super::RedisSettings;
use super::dial::{Address, Dialer};
use super::fault::Fault;
use super::script::Script;
use super::sentinel::Sentinels;

const CONNECT_DEADLINE: Duration = Duration::from_secs(4);
const REPLY_DEADLINE: Duration = Duration::from_secs(3);
/// Large commands and replies get more time, or a slow network would never let them through.
const SLOWEST_BYTES_PER_MS: usize = 1_000;
/// The most arguments that a command gets where it can be split. ElastiCache Serverless takes 3,999.
pub const MAX_ARGUMENTS: usize = 3_900;
const WATCH_EVERY: Duration = Duration::from_secs(1);

/// Hands out the current [`Link`]. All threads share it.
pub struct Links {
    dialer: Dialer,
    redactor: Arc<Redactor>,
    sentinels: Option<Arc<Sentinels>>,
    /// The nodes that a Cluster last had, so that it is found again when every seed is down.
    cluster_nodes: Mutex<Vec<Address>>,
    /// The settings say that the server is sharded, whatever it says of itself.
    is_sharded: bool,
    current: tokio::sync::Mutex<Option<Arc<Link>>>,
}

pub struct Link {
    address: Address,
    redactor: Arc<Redactor>,
    connection: Connection,
    is_sharded: bool,
    /// The bytes of the commands under way and of their replies, which a new command may have to wait for.
    bytes_in_flight: AtomicUsize,
    retired: AtomicBool,
}

/// Counts towards a link's bytes in flight until it is dropped.
struct InFlight<'a>(&'a AtomicUsize, usize);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

#[derive(Clone)]
enum Connection {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
}

/// What a server says of itself. Unlike `INFO`, `HELLO` is open to every ACL user.
struct Hello(HashMap<String, Value>);

impl Hello {
    async fn ask(connection: &mut MultiplexedConnection) -> RedisResult<Self> {
        redis::cmd("HELLO").arg(2).query_async(connection).await.map(Self)
    }

    fn says(&self, field: &str, expected: &str) -> bool {
        matches!(self.0.get(field), Some(Value::BulkString(text)) if text == expected.as_bytes())
    }
}

impl Links {
    pub fn new(settings: &RedisSettings) -> Result<Self, Invalid> {
        let dialer = Dialer::new(settings)?;
        let sentinels = settings.sentinel.as_ref().map(|sentinel| Arc::new(Sentinels::new(&dialer, sentinel)));
        let is_sharded = settings.cluster;
        let mut redactor = Redactor::default();
        redactor.add_references(&settings.url);
        Ok(Self {
            dialer,
            redactor: redactor.into(),
            sentinels,
            cluster_nodes: Mutex::default(),
            is_sharded,
            current: Default::default(),
        })
    }

    pub async fn get(&self) -> PortResult<Arc<Link>> {
        let mut address = self.dialer.seeds[0].clone();
        let attempt = timeout(CONNECT_DEADLINE, async {
            let mut current = self.current.lock().await;
            current.take_if(|link| link.retired.load(Ordering::Relaxed));
            if let Some(link) = &*current {
                return Ok(link.clone());
            }
            let connection = self.connect(&mut address).await?;
            let link = Arc::new(Link {
                address: address.clone(),
                redactor: self.redactor.clone(),
                is_sharded: self.is_sharded || matches!(connection, Connection::Cluster(_)),
                connection,
                bytes_in_flight: AtomicUsize::new(0),
                retired: AtomicBool::new(false),
            });
            tokio::spawn(watch(Arc::downgrade(&link), self.sentinels.clone()));
            Ok(current.insert(link).clone())
        });
        let attempt: Result<_, Fault> = attempt.await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        attempt.map_err(|fault| unavailable(&address, fault, &self.redactor))
    }

    /// Leaves in `address` the server that it reached, or failed to.
    async fn connect(&self, address: &mut Address) -> Result<Connection, Fault> {
        let mut candidates = self.dialer.seeds.clone();
        if let Some(sentinels) = &self.sentinels {
            *address = sentinels.primary().await?;
            candidates = vec![address.clone()];
        }
        candidates.extend(self.cluster_nodes.lock().iter().cloned());
        let greetings = candidates.iter().enumerate().map(|(index, candidate)| {
            Box::pin(async move {
                // Later candidates are only needed when the first is down.
                if index > 0 {
                    sleep(Duration::from_millis(200)).await;
                }
                self.greet(candidate).await.map(|greeted| (candidate, greeted)).map_err(|fault| (candidate, fault))
            })
        });
        let (reached, (connection, is_cluster)) = match select_ok(greetings).await {
            Ok((first, _)) => first,
            Err((last, fault)) => {
                *address = last.clone();
                return Err(fault);
            }
        };
        *address = reached.clone();
        if is_cluster {
            return self.join_cluster(reached).await;
        }
        if *reached != candidates[0] {
            return Err(Fault::Unfit("`peers` is for Sentinels and Cluster nodes, and this server is neither".into()));
        }
        Ok(Connection::Server(connection))
    }

    /// Also tells whether the server is a node of a Cluster.
    async fn greet(&self, address: &Address) -> Result<(MultiplexedConnection, bool), Fault> {
        let mut connection = self.dialer.server(address).await.map_err(Fault::in_greeting)?;
        let hello = timeout(REPLY_DEADLINE, Hello::ask(&mut connection)).await?;
        let unfit = match hello {
            Err(error) if error.code() == Some("ERR") => "it does not know HELLO; Redis 6.2 or later is needed",
            Err(error) => return Err(Fault::in_greeting(error)),
            Ok(hello) if hello.says("mode", "cluster") => return Ok((connection, true)),
            Ok(hello) if hello.says("mode", "sentinel") => "this is a Sentinel; set `sentinel = { master = \"NAME\" }`",
            Ok(hello) if hello.says("role", "master") => return Ok((connection, false)),
            Ok(_) => "this server is a replica; unless a failover is under way, name the primary in `url`",
        };
        Err(Fault::Unfit(unfit.into()))
    }

    async fn join_cluster(&self, seed: &Address) -> Result<Connection, Fault> {
        let mut connection = self.dialer.cluster(std::slice::from_ref(seed)).await?;
        let ranges: Vec<Vec<Value>> = redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut connection).await?;
        let nodes = ranges.iter().flat_map(|range| range.iter().skip(2)).filter_map(|node| {
            let [host, port, ..] = node.as_sequence()? else { return None };
            Some(Address { host: from_redis_value_ref(host).ok()?, port: from_redis_value_ref(port).ok()? })
        });
        *self.cluster_nodes.lock() = nodes.collect::<BTreeSet<_>>().into_iter().collect();
        Ok(Connection::Cluster(connection))
    }
}

/// Retires a link whose server is no longer the primary. Such a server goes on answering reads, and takes writes too
/// until Sentinel reaches it.
async fn watch(link: Weak<Link>, sentinels: Option<Arc<Sentinels>>) {
    loop {
        sleep(WATCH_EVERY).await;
        let Some(link) = link.upgrade() else { return };
        let Connection::Server(mut connection) = link.connection.clone() else { return };
        let is_stale = match &sentinels {
            Some(sentinels) => sentinels.primary().await.is_ok_and(|primary| primary != link.address),
            None => {
                let hello = timeout(REPLY_DEADLINE, Hello::ask(&mut connection)).await;
                matches!(hello, Ok(Ok(hello)) if !hello.says("role", "master"))
            }
        };
        if is_stale {
            tracing::info!("Redis at {} is no longer the primary", link.redactor.redact(&link.address.to_string()));
            return link.retired.store(true, Ordering::Relaxed);
        }
    }
}

impl Link {
    /// Whether it leads to a Cluster's nodes, rather than to one address.
    pub fn is_cluster(&self) -> bool {
        matches!(self.connection, Connection::Cluster(_))
    }

    /// Whether the keys of each command must share a hash slot.
    pub fn is_sharded(&self) -> bool {
        self.is_sharded
    }

    pub fn unavailable(&self, cause: impl std::fmt::Display) -> Unavailable {
        unavailable(&self.address, cause, &self.redactor)
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> PortResult<T> {
        self.fetch(command, 0).await
    }

    /// For a command whose reply may have about `reply_bytes`.
    pub async fn fetch<T: FromRedisValue>(&self, command: &Cmd, reply_bytes: usize) -> PortResult<T> {
        self.send(command, reply_bytes, None).await.map_err(|fault| self.unavailable(fault))
    }

    /// For a command that names no key. On a Cluster it goes to the primary that has `slot`.
    pub async fn query_at<T: FromRedisValue>(&self, command: &Cmd, slot: Option<Slot>) -> PortResult<T> {
        self.send(command, 0, slot).await.map_err(|fault| self.unavailable(fault))
    }

    pub async fn try_query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Fault> {
        self.send(command, 0, None).await
    }

    /// Sends a command made by `script`, with the script's text if the server does not have it.
    pub async fn eval<T: FromRedisValue>(&self, script: &Script, command: &Cmd) -> PortResult<T> {
        self.try_eval(script, command).await.map_err(|fault| self.unavailable(fault))
    }

    pub async fn try_eval<T: FromRedisValue>(&self, script: &Script, command: &Cmd) -> Result<T, Fault> {
        match self.try_query(command).await {
            Err(fault) if fault.is("NOSCRIPT") => self.try_query(&script.in_full(command)).await,
            result => result,
        }
    }

    pub async fn send<T: FromRedisValue>(
        &self,
        command: &Cmd,
        reply_bytes: usize,
        slot: Option<Slot>,
    ) -> Result<T, Fault> {
        let bytes: usize = command.args_iter().map(|arg| if let Arg::Simple(arg) = arg { arg.len() } else { 0 }).sum();
        let reply = async {
            match self.connection.clone() {
                Connection::Server(mut connection) => command.query_async(&mut connection).await,
                Connection::Cluster(connection) => Ok(T::from_redis_value(route(connection, command, slot).await?)?),
            }
        };
        self.in_time(bytes + reply_bytes, reply).await
    }

    /// For commands of about `bytes` that no other may come between.
    pub async fn pipeline<T: FromRedisValue>(&self, commands: &Pipeline, bytes: usize) -> Result<T, Fault> {
        match self.connection.clone() {
            Connection::Server(mut connection) => self.in_time(bytes, commands.query_async(&mut connection)).await,
            Connection::Cluster(mut connection) => self.in_time(bytes, commands.query_async(&mut connection)).await,
        }
    }

    async fn in_time<T>(&self, bytes: usize, reply: impl Future<Output = RedisResult<T>>) -> Result<T, Fault> {
        let in_flight = InFlight(&self.bytes_in_flight, bytes);
        let bytes = self.bytes_in_flight.fetch_add(in_flight.1, Ordering::Relaxed) + in_flight.1;
        let deadline = REPLY_DEADLINE + Duration::from_millis((bytes / SLOWEST_BYTES_PER_MS) as u64);
        let reply = timeout(deadline, reply).await.map_err(Fault::from).and_then(|reply| Ok(reply?));
        if reply.as_ref().is_err_and(Fault::needs_reconnect) {
            self.retired.store(true, Ordering::Relaxed);
        }
        reply
    }
}

async fn route(mut connection: ClusterConnection, command: &Cmd, slot: Option<Slot>) -> RedisResult<Value> {
    let node = |slot| SingleNodeRoutingInfo::SpecificNode(Route::with_slot(slot, SlotAddr::Master));
    let reply = match slot {
        Some(slot) => connection.route_command(command.clone(), RoutingInfo::SingleNode(node(slot))).await,
        None => command.query_async(&mut connection).await,
    };
    let reply = reply.and_then(Value::extract_error);
    let Some(slot) = reply.as_ref().err().and_then(|error| Slot::new(error.redirect_node()?.1)) else { return reply };
    // The slot is migrating. The client sends ASKING on its own, and another command has come between and used it up.
    let mut asking = redis::pipe();
    asking.cmd("ASKING").add_command(command.clone());
    connection.route_pipeline(asking, 1, 1, node(slot)).await?.pop().unwrap_or(Value::Nil).extract_error()
}

fn unavailable(address: &Address, cause: impl std::fmt::Display, redactor: &Redactor) -> Unavailable {
    Unavailable(format!("Redis at {}", redactor.redact(&format!("{address}: {cause}"))))
}
