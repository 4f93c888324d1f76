//! What the engine needs from outside. Connectors implement these traits.
//!
//! A port reports [`Unavailable`] and leaves the retrying to the engine, which also names the cause in `/status`.
//! Every operation may therefore be repeated, and one that timed out may still land later.

mod api;
mod clock;
mod feed;
mod identity;
pub mod memory;
mod payloads;
mod sink;
mod source;
mod store;
mod transaction;

pub use api::{Api, ApiFactory, HttpRequest, HttpResponse, TransportError};
pub use clock::Clock;
pub use feed::{ControlFeed, ControlMessage};
pub use identity::{Epoch, InstanceId, Version};
pub use payloads::Payloads;
pub use sink::{Refusal, Sink};
pub use source::{Assignment, Batch, CommandMark, LeaderEpoch, OffsetSpec, Offsets, Source, SourceKind};
pub use store::{DocumentName, Grant, IndexGroup, Store, StoredKey, Summary};
pub use transaction::{Committed, Expected, Fence, KeyCommit, Rejection, StateSwap, Transaction};

pub use crate::flow::position::Position;
pub use crate::rules::message::{Extra, KeyName, Message, Offset, Origin, Partition, TombstoneCopy};
pub use crate::rules::write::{DataType, Target};
pub use crate::state::effects::Row;
pub use crate::state::index::{IndexEntry, IndexRange};
pub use crate::state::letter::{DeadLetter, LetterOp};
pub use crate::state::stored::QueueOp;
pub use crate::state::write::{Claim, Op, Write};

/// A server cannot do its part just now. The text names the server and what to check, and holds no secret.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub String);

pub type PortResult<T> = Result<T, Unavailable>;
