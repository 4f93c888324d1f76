//! What a pipeline tells about itself: blockers, metrics, and the views that the admin API shows.

pub mod blockers;
pub mod causes;
pub mod error;
pub mod explain;
pub mod instances;
pub mod metrics;
pub mod view;

use view::{RulesVersion, Status};

/// Where the actors post what they know, so that asking for it never waits for one of them.
#[derive(Default)]
pub struct StatusSnapshot {
    pub status: Status,
    /// Why nothing is read, whatever the gate says.
    pub halted: Option<&'static str>,
    pub topic_id: Option<u64>,
    /// How many partitions the source has, once it has told.
    pub partition_count: Option<usize>,
    pub history: Vec<RulesVersion>,
    /// The Unix milliseconds of the oldest change that is pending in the store, and of the oldest that this instance has
    /// not finished or not read.
    pub pending_since_ms: Option<i64>,
    pub unfinished_since_ms: Option<i64>,
}
