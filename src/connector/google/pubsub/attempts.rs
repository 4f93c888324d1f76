//! Counts the attempts of Google's client to open a stream.
//!
//! The client retries a refused stream for ever and tells nobody. But it asks its credentials at each attempt, on the
//! task that waits for the next message.

use std::sync::Arc;
use std::time::Duration;

use google_cloud_auth::credentials::{CacheableResource, Credentials, CredentialsProvider};
use google_cloud_auth::errors::CredentialsError;
use http::{Extensions, HeaderMap};
use tokio::sync::Semaphore;
use tokio::time::timeout;

tokio::task_local! {
    static COUNTER: Arc<Semaphore>;
}

pub struct Attempts(Arc<Semaphore>);

impl Attempts {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(0)))
    }

    /// Counts the attempts that `future` makes with [`counted`] credentials.
    pub async fn during<T>(&self, future: impl Future<Output = T>) -> T {
        COUNTER.scope(self.0.clone(), future).await
    }

    /// Whether `count` attempts are made before `patience` runs out. Either way the count starts again.
    pub async fn reach(&self, count: u32, patience: Duration) -> bool {
        let is_reached = timeout(patience, self.0.acquire_many(count)).await.is_ok();
        self.0.forget_permits(usize::MAX);
        is_reached
    }
}

pub fn counted(credentials: Credentials) -> Credentials {
    Counted(credentials).into()
}

#[derive(Debug)]
struct Counted(Credentials);

impl CredentialsProvider for Counted {
    async fn headers(&self, extensions: Extensions) -> Result<CacheableResource<HeaderMap>, CredentialsError> {
        // Acknowledgements are sent from other tasks, which have no counter.
        let _ = COUNTER.try_with(|counter| counter.add_permits(1));
        self.0.headers(extensions).await
    }

    async fn try_universe_domain(&self) -> Result<Option<String>, CredentialsError> {
        self.0.try_universe_domain().await
    }
}
