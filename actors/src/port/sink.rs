use async_trait::async_trait;

use super::{PortResult, Row};

/// A row that a sink will never take.
#[derive(Debug, Clone, PartialEq)]
pub struct Refusal {
    pub index: usize,
    pub reason: String,
}

/// Lives on the Writer's thread.
#[async_trait(?Send)]
pub trait Sink {
    /// For `/status` and dead letters, such as `kafka topic enriched`.
    fn name(&self) -> &str;

    /// Returns once every row is acknowledged, in order, or refused. After an error all rows are offered again.
    async fn append(&self, rows: &[Row]) -> PortResult<Vec<Refusal>>;
}
