//! Why an operator's request failed.

use crate::port::Unavailable;
use crate::rules::spec::Invalid;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Unavailable(String),
}

impl Error {
    pub(crate) fn still_starting() -> Self {
        Self::Unavailable("still starting: see `blocked` in /status".into())
    }
}

impl From<Unavailable> for Error {
    fn from(error: Unavailable) -> Self {
        Self::Unavailable(error.0)
    }
}
