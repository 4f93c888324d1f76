//! The Lua scripts. None has a shebang, which Redis 6 lacks and which would refuse even reads when memory is full.

use std::sync::LazyLock;

use redis::{Arg, Cmd};

macro_rules! script {
    ($name:ident = $($file:literal),+) => {
        pub static $name: LazyLock<Script> =
            LazyLock::new(|| Script::new(concat!($(include_str!(concat!("lua/", $file, ".lua"))),+)));
    };
}

script!(COMMIT = "commit/plan", "commit/strings", "commit/writes", "commit/letters", "index", "commit/main");
script!(ERASURES = "erasures");
script!(GROUPS = "groups");
script!(HEARTBEATS = "heartbeats");
script!(LEASE = "lease");
script!(PRUNE = "index", "prune");
script!(QUEUE_SIZES = "queue_sizes");
script!(REPAIRS = "repairs");
script!(SET_IF = "set_if");
script!(SPEND = "spend");
script!(STATE_SIZES = "state_sizes");
script!(SWAP_DOCUMENT = "swap_document");
script!(TAKE = "take");

/// Unlike [`redis::Script`], it lets arguments go straight into the command, and needs no `SCRIPT LOAD` on every node.
pub struct Script {
    text: &'static str,
    hash: String,
}

impl Script {
    fn new(text: &'static str) -> Self {
        Self { text, hash: redis::Script::new(text).get_hash().into() }
    }

    /// The caller appends this many keys, then the arguments.
    pub fn begin(&self, mut command: Cmd, keys: usize) -> Cmd {
        command.arg("EVALSHA").arg(&self.hash).arg(keys);
        command
    }

    /// The caller appends the arguments.
    pub fn on(&self, key: &str) -> Cmd {
        self.begin(Cmd::new(), 1).arg(key).take()
    }

    /// The same call with the script's text, which the server then keeps.
    pub fn in_full(&self, call: &Cmd) -> Cmd {
        let mut command = redis::cmd("EVAL");
        command.arg(self.text);
        for arg in call.args_iter().skip(2) {
            if let Arg::Simple(bytes) = arg {
                command.arg(bytes);
            }
        }
        command
    }
}
