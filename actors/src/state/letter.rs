//! Dead letters, and changes to their stream.

use crate::rules::message::{KeyName, Message, Origin};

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
#[derive(Debug, Clone, PartialEq)]
pub enum LetterOp {
    /// Appends the letter, and removes an earlier one of the same identity.
    Put(Box<DeadLetter>),
    /// For a redriven record that died again: removes the letter that has `key` and the new letter's origin, and
    /// appends the new one. It does nothing if that letter was discarded meanwhile.
    Replace {
        key: Option<KeyName>,
        letter: Box<DeadLetter>,
    },
    Remove {
        key: Option<KeyName>,
        origin: Origin,
    },
    RemoveKey(KeyName),
}

impl LetterOp {
    /// The letter that it appends.
    pub fn letter(&self) -> Option<&DeadLetter> {
        match self {
            Self::Put(letter) | Self::Replace { letter, .. } => Some(letter),
            Self::Remove { .. } | Self::RemoveKey(_) => None,
        }
    }
}
