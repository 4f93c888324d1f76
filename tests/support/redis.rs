//! Real Redis servers on free loopback ports: alone, behind Sentinel, as a Cluster, or with TLS and an ACL user.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::{env, fs, thread};

use redis::cluster::ClusterClient;
use redis::{Client, Cmd, FromRedisValue, RedisResult};
use tempfile::TempDir;

use super::certificates::Certificates;
use super::eventually;

/// `tests/redis-versions` names other servers than the system's.
static PROGRAM: LazyLock<String> = LazyLock::new(|| env::var("SLUICEBOX_TEST_REDIS").unwrap_or("redis-server".into()));

/// Whether the servers are Redis 6, which lacks some commands and settings.
pub static IS_REDIS_6: LazyLock<bool> = LazyLock::new(|| {
    let version = Command::new(&*PROGRAM).arg("--version").output().expect("redis-server is missing");
    String::from_utf8_lossy(&version.stdout).contains("v=6.")
});

/// One `redis-server`, killed when dropped. It saves only when told to.
pub struct Redis {
    pub port: u16,
    program: &'static str,
    process: Child,
    dir: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::with("")
    }

    /// One that has vector sets, whatever the other tests run on.
    pub fn version_8() -> Self {
        static PATH: LazyLock<String> = LazyLock::new(|| {
            let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/redis-8")).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8(output.stdout).unwrap().trim().into()
        });
        Self::launch_program(&PATH, String::new)
    }

    /// With more lines of `redis.conf`.
    pub fn with(config: &str) -> Self {
        Self::launch(|| config.into())
    }

    fn launch(config: impl FnMut() -> String) -> Self {
        Self::launch_program(&PROGRAM, config)
    }

    /// Another process may take a free port first, so `config` is asked again for each attempt.
    fn launch_program(program: &'static str, mut config: impl FnMut() -> String) -> Self {
        let mut log = String::new();
        for _ in 0..5 {
            let (dir, port) = (TempDir::new().unwrap(), free_port());
            let base = format!("bind 127.0.0.1\nport {port}\nlogfile redis.log\n");
            fs::write(dir.path().join("redis.conf"), base + &config()).unwrap();
            let mut server = Self { port, program, process: spawn(program, &dir), dir };
            if server.listens() {
                return server;
            }
            log = fs::read_to_string(server.dir.path().join("redis.log")).unwrap_or_default();
        }
        panic!("redis-server did not start: {log}");
    }

    fn listens(&mut self) -> bool {
        let mut exited = false;
        eventually("Redis listens", || {
            exited = self.process.try_wait().unwrap().is_some();
            exited || TcpStream::connect(("127.0.0.1", self.port)).is_ok()
        });
        !exited
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connection(&self) -> redis::Connection {
        Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    pub fn try_query<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        Cmd::new().arg(words).query(&mut Client::open(self.url())?.get_connection()?)
    }

    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_query(words).unwrap()
    }

    #[track_caller]
    pub fn run(&self, words: &[&str]) {
        self.query::<()>(words);
    }

    #[track_caller]
    pub fn get(&self, key: &str) -> Option<String> {
        self.query(&["GET", key])
    }

    /// One field of `INFO`.
    pub fn info(&self, field: &str) -> Option<String> {
        self.try_query::<redis::InfoDict>(&["INFO", "everything"]).ok()?.get(field)
    }

    /// Takes the snapshot that [`Self::restart`] goes back to.
    pub fn save(&self) {
        self.run(&["SAVE"]);
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// Kills it and starts it again on the same port, from its last snapshot. It may still be loading on return.
    pub fn restart(&mut self) {
        self.kill();
        eventually("Redis has its port again", || {
            self.process = spawn(self.program, &self.dir);
            self.listens()
        });
    }

    /// A new replica of this server, in step with it.
    pub fn replica(&self) -> Self {
        self.run(&["CONFIG", "SET", "repl-diskless-sync-delay", "0"]);
        let replica = Self::with(&format!("replicaof 127.0.0.1 {}\nrepl-diskless-sync-delay 0", self.port));
        eventually("the replica is in step", || replica.info("master_link_status").as_deref() == Some("up"));
        replica
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn spawn(program: &str, dir: &TempDir) -> Child {
    let config = fs::read_to_string(dir.path().join("redis.conf")).unwrap();
    let flags: &[&str] = if config.contains("sentinel monitor") { &["--sentinel"] } else { &["--save", ""] };
    let mut command = Command::new(program);
    command.arg("redis.conf").args(flags).current_dir(dir).stdin(Stdio::null());
    command.spawn().expect("redis-server is missing: tests/run installs it")
}

/// A primary, a replica, and one Sentinel that knows them as [`Self::NAME`].
pub struct RedisSentinel {
    pub sentinel: Redis,
    pub servers: [Redis; 2],
}

impl RedisSentinel {
    pub const NAME: &str = "main";

    pub fn start() -> Self {
        let primary = Redis::start();
        let replica = primary.replica();
        let sentinel = Redis::with(&format!(
            "sentinel monitor {0} 127.0.0.1 {1} 1\n\
             sentinel down-after-milliseconds {0} 1500\n\
             sentinel failover-timeout {0} 3000",
            Self::NAME,
            primary.port
        ));
        Self { sentinel, servers: [primary, replica] }
    }

    /// The lines of a `[redis]` section.
    pub fn settings(&self) -> String {
        format!("url = '{}'\nsentinel = {{ master = '{}' }}\n", self.sentinel.url(), Self::NAME)
    }

    /// The index in `servers` of the one that Sentinel names.
    pub fn primary_index(&self) -> usize {
        let (_, port): (String, u16) = self.sentinel.query(&["SENTINEL", "get-master-addr-by-name", Self::NAME]);
        self.servers.iter().position(|server| server.port == port).unwrap()
    }

    pub fn primary(&self) -> &Redis {
        &self.servers[self.primary_index()]
    }

    /// Promotes the replica. The old primary stays up, and takes writes until Sentinel demotes it seconds later.
    pub fn fail_over(&self) {
        let old = self.primary_index();
        eventually("Sentinel starts a failover", || {
            self.sentinel.try_query::<()>(&["SENTINEL", "failover", Self::NAME]).is_ok()
        });
        eventually("the replica is promoted", || self.primary_index() != old);
    }
}

/// Three primaries.
pub struct RedisCluster {
    pub nodes: Vec<Redis>,
}

impl RedisCluster {
    pub fn start() -> Self {
        let mut cluster = Self { nodes: Vec::new() };
        for (first, last) in [(0, 5460), (5461, 10922), (10923, 16383)] {
            let slots: Vec<u16> = (first..=last).collect();
            redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots).exec(&mut cluster.join().connection()).unwrap();
        }
        let is_ok = |node: &Redis| node.query::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok");
        eventually("the Cluster serves every slot", || cluster.nodes.iter().all(is_ok));
        cluster
    }

    /// Adds a node that has no slots.
    pub fn join(&mut self) -> &Redis {
        let mut bus = 0;
        let node = Redis::launch(|| {
            bus = free_port();
            let bus = if *IS_REDIS_6 { String::new() } else { format!("cluster-port {bus}") };
            format!("cluster-enabled yes\n{bus}\ncluster-node-timeout 2000\nrepl-diskless-sync-delay 0")
        });
        if *IS_REDIS_6 {
            bus = node.port + 10_000;
        }
        for other in &self.nodes {
            other.run(&["CLUSTER", "MEET", "127.0.0.1", &node.port.to_string(), &bus.to_string()]);
        }
        self.nodes.push(node);
        self.nodes.last().unwrap()
    }

    pub fn url(&self) -> String {
        self.nodes[0].url()
    }

    /// Sends a command to the node that has its key.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        let client = ClusterClient::new(self.nodes.iter().map(Redis::url)).unwrap();
        Cmd::new().arg(words).query(&mut client.get_connection().unwrap()).unwrap()
    }
}

/// A stand-in for a sharded service behind one address: a Cluster of one node, which refuses scripts that span slots,
/// behind a proxy that calls it standalone.
pub struct RedisSharded {
    pub port: u16,
    pub node: Redis,
}

impl RedisSharded {
    pub fn start() -> Self {
        let mut cluster = RedisCluster { nodes: Vec::new() };
        cluster.join();
        let node = cluster.nodes.remove(0);
        let slots: Vec<u16> = (0..16_384).collect();
        redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots).exec(&mut node.connection()).unwrap();
        eventually("it serves every slot", || node.query::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok"));
        let port = relay(node.port, |reply| {
            let (said, says) = (&b"mode\r\n$7\r\ncluster"[..], &b"mode\r\n$10\r\nstandalone"[..]);
            match reply.windows(said.len()).position(|bytes| bytes == said) {
                Some(at) => [&reply[..at], says, &reply[at + said.len()..]].concat(),
                None => reply.to_vec(),
            }
        });
        Self { port, node }
    }
}

/// A loopback port that leads to `upstream`, and passes each piece of its replies through `change`.
pub fn relay(upstream: u16, change: fn(&[u8]) -> Vec<u8>) -> u16 {
    fn pump(mut from: TcpStream, mut to: TcpStream, change: fn(&[u8]) -> Vec<u8>) {
        let (mut buffer, _) = (vec![0; 64 << 10], to.set_nodelay(true));
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && to.write_all(&change(&buffer[..length])).is_ok()
        {}
        let _ = to.shutdown(Shutdown::Both);
    }
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(("127.0.0.1", upstream)) else { return };
            let (requests, replies) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || pump(requests, server, <[u8]>::to_vec));
            thread::spawn(move || pump(replies, client, change));
        }
    });
    port
}

/// A server with a TLS port under a private CA, and one ACL user. `server` reaches its plain port, as `default`.
pub struct RedisTls {
    pub server: Redis,
    pub tls_port: u16,
    pub certificates: Certificates,
}

impl RedisTls {
    pub const USER: &str = "sluice";
    pub const PASSWORD: &str = "hunter2-of-redis";

    /// `acl` is the user's rules, such as `~sluicebox:* ~color:* +@all`.
    pub fn start(acl: &str) -> Self {
        let certificates = Certificates::new();
        let [certificate, key, ca] = ["host.pem", "host.key", "ca.pem"].map(|name| certificates.file(name));
        let mut tls_port = 0;
        let server = Redis::launch(|| {
            tls_port = free_port();
            format!(
                "tls-port {tls_port}\ntls-cert-file {certificate:?}\ntls-key-file {key:?}\n\
                 tls-ca-cert-file {ca:?}\ntls-auth-clients no\nuser {} on >{} {acl}",
                Self::USER,
                Self::PASSWORD
            )
        });
        Self { server, tls_port, certificates }
    }

    pub fn url(&self) -> String {
        format!("rediss://{}:{}@127.0.0.1:{}", Self::USER, Self::PASSWORD, self.tls_port)
    }

    /// The lines of a `[redis]` section.
    pub fn settings(&self) -> String {
        format!("url = '{}'\nca = '{}'\n", self.url(), self.certificates.file("ca.pem").display())
    }
}

pub fn free_port() -> u16 {
    // Below the ports that the system hands out, or another socket could get it before the server has started.
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| AtomicU16::new(fastrand::u16(20_000..30_000)));
    let mut ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed));
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}
