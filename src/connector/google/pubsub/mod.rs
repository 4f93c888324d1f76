//! Pub/Sub, by streaming pull on Google's client.

mod attempts;
mod feed;
mod hang_up;
mod pull;
mod source;
mod subscription;

pub use feed::PubSubFeed;
pub use source::PubSubSource;
pub use subscription::{PubSubSettings, probe_subscription};
