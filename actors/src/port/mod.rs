//! What the engine needs from outside. Connectors implement these traits.
//!
//! A port reports [`Unavailable`] and leaves the retrying to the engine, which also names the cause in `/status`.
//! Every operation may therefore be repeated, and one that timed out may still land later.

mod api;
mod feed;
mod sink;
mod source;
mod store;

pub use api::{Api, ApiFactory, HttpRequest, HttpResponse, TransportError};
pub use feed::{ControlFeed, ControlMessage};
pub use sink::{Refusal, Row, Sink};
pub use source::{Assignment, Batch, OffsetSpec, Offsets, Source, SourceKind};
pub use store::{Committed, DeadLetter, Fence, Grant, KeyCommit, LetterOp, StateSwap, Store, Token, Transaction};

pub use crate::flow::position::Position;
pub use crate::rules::message::{Extra, KeyName, Message, Offset, Origin, Partition};
pub use crate::rules::write::Write;

/// A server cannot do its part just now. The text names the server and what to check, and holds no secret.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub String);

pub type PortResult<T> = Result<T, Unavailable>;
