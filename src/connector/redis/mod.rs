//! The [`Store`](sluicebox_actors::port::Store) on Redis: one server, Sentinel or Cluster.

mod commit;
mod dial;
mod fault;
mod inspect;
mod layout;
mod letter;
mod link;
mod load;
mod pack;
mod probe;
mod scan;
mod script;
mod sentinel;
mod settings;
mod store;
mod switch;

pub use inspect::ServerFacts;
pub use settings::{RedisSettings, SentinelSettings};
pub use store::RedisStore;
pub use switch::STANDING_BY;
