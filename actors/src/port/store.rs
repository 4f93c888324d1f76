use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;

use super::{KeyName, Message, Origin, Partition, PortResult, Position, Write};

/// Names one version of something stored. Random, so that no two writers make the same one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Token(pub u64);

impl Token {
    /// The version of what is not stored.
    pub const ABSENT: Self = Self(0);

    pub fn fresh() -> Self {
        Self(fastrand::u64(1..))
    }

    /// An owner counts its steps from a fresh token, so that it can tell its later ones from its earlier ones.
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1).max(1))
    }

    /// Whether this is `other`, or was counted on from it.
    pub fn is_at_or_after(self, other: Self) -> bool {
        self != Self::ABSENT && self.0.wrapping_sub(other.0) < 1 << 32
    }
}

/// One atomic change of the store. See [`Store::commit`].
#[derive(Debug, Clone, Default)]
pub struct Transaction {
    /// The value that every fence of this step takes.
    pub token: Token,
    pub fences: Vec<Fence>,
    /// No key appears twice.
    pub keys: Vec<KeyCommit>,
    /// Applied in order.
    pub letters: Vec<LetterOp>,
    /// Repairs to take off the queue.
    pub repaired: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct Fence {
    pub partition: Partition,
    /// `None` takes the partition from whoever holds it.
    pub expected: Option<Token>,
    /// `None` leaves the stored position as it is.
    pub position: Option<Position>,
}

#[derive(Debug, Clone, Default)]
pub struct KeyCommit {
    /// `None` for the writes of a keyless record.
    pub state: Option<StateSwap>,
    /// Applied in order.
    pub writes: Vec<Write>,
}

#[derive(Debug, Clone)]
pub struct StateSwap {
    pub key: KeyName,
    pub expected: Token,
    /// The expected version was stored with a `ttl`, so no state at all is as good.
    pub may_have_expired: bool,
    pub version: Token,
    /// Opaque, and starts with its format version.
    pub bytes: Vec<u8>,
    pub ttl: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct DeadLetter {
    pub key: Option<KeyName>,
    pub cause: String,
    pub message: Message,
}

impl DeadLetter {
    pub fn origin(&self) -> Origin {
        self.message.origin
    }
}

/// A letter is identified by its key and [`Origin::id`], so that repeating an operation doubles nothing.
#[derive(Debug, Clone)]
pub enum LetterOp {
    /// Appends the letter, and removes an earlier one of the same identity.
    Put(Box<DeadLetter>),
    Remove {
        key: Option<KeyName>,
        origin: Origin,
    },
    RemoveKey(KeyName),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Committed {
    /// Stored, now or by an earlier attempt. `dead_letters` is how many the store now holds.
    Applied { dead_letters: u64 },
    /// A fence or a key's version was not the expected one: another owner wrote, or the store lost its tail.
    Fenced,
    /// These writes can never succeed, as (index in `keys`, index in `writes`, reason). The step may be amended.
    /// Only a hash's field is ever refused, or on a sharded store a write outside its key's shard.
    Refused(Vec<(usize, usize, String)>),
}

/// A share of a rate limit's current window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grant {
    pub calls: u64,
    pub window_left: Duration,
}

/// Every operation ends within a few seconds, with its result or an error. Usable from any thread.
#[async_trait]
pub trait Store: Send + Sync {
    /// Each key's version and state, in the order asked.
    async fn load(&self, keys: &[KeyName]) -> PortResult<Vec<Option<(Token, Vec<u8>)>>>;

    /// Applies all of the step or none of it:
    ///
    /// 1. If it has fences and they all hold `token` already, it was applied before, and nothing more is done.
    /// 2. If a fence holds neither `token` nor the expected value, it is `Fenced`.
    /// 3. A key whose version is already the new one is passed over, with its writes. One whose version is not the
    ///    expected one makes the step `Fenced`.
    /// 4. If any write cannot succeed, it is `Refused`.
    ///
    /// A sharded store may apply it in three atomic stages: the check of the fences with the letters; each key with
    /// its writes; the fences, checked again, with the positions and repairs.
    async fn commit(&self, step: &Transaction) -> PortResult<Committed>;

    /// The fence and position of every partition that has either.
    async fn positions(&self) -> PortResult<BTreeMap<Partition, (Token, Option<Position>)>>;

    /// One partition's fence.
    async fn fence(&self, partition: Partition) -> PortResult<Token> {
        Ok(self.positions().await?.get(&partition).map_or(Token::ABSENT, |(fence, _)| *fence))
    }

    /// Takes or renews the one lease, unless another holder has it. A `ttl` of zero gives it up.
    async fn lease(&self, holder: Token, ttl: Duration) -> PortResult<bool>;

    /// The version of the control document, with the document unless it is absent or its version is `known`.
    async fn control(&self, known: Token) -> PortResult<(Token, Option<String>)>;

    /// Replaces the control document if its version is `expected`. Also true if it is `version` already.
    async fn swap_control(&self, expected: Token, version: Token, document: &str) -> PortResult<bool>;

    /// Up to `limit` letters with their entry ids, oldest first, from the first one after entry `after`. An entry id
    /// is two integers joined by `-`, and later entries have greater ids.
    async fn dead_letters(&self, after: Option<&str>, limit: usize) -> PortResult<Vec<(String, DeadLetter)>>;

    async fn dead_letter(&self, entry: &str) -> PortResult<Option<DeadLetter>>;

    /// Queues repairs for the owners of these partitions. The queue is a set.
    async fn request_repairs(&self, repairs: &[(Partition, String)]) -> PortResult<()>;

    /// Up to `limit` queued repairs of these partitions, those of one partition in the order of their text.
    async fn repairs(&self, partitions: &[Partition], limit: usize) -> PortResult<Vec<String>>;

    /// Takes up to `want` of the `limit` calls that `counter` allows in each window. Windows follow the store's
    /// clock, and start at multiples of `window` (whole milliseconds) since the Unix epoch.
    async fn take(&self, counter: &str, limit: u64, window: Duration, want: u64) -> PortResult<Grant>;
}
