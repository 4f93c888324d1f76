//! An endpoint's settings as all threads share them, kept in step with the files that its secrets come from.

use std::rc::Rc;
use std::sync::Arc;

use parking_lot::Mutex;

use super::endpoint::Prepared;
use super::{Client, Transport};
use crate::endpoint::Endpoint;
use crate::port::Api;
use crate::rules::spec::Invalid;

/// A server that requests are sent to.
pub struct Remote {
    /// Its table in the configuration, such as `endpoints.geo`.
    name: String,
    has_files: bool,
    state: Mutex<State>,
}

struct State {
    /// With what the files held when they were last read, usable or not.
    settings: Endpoint,
    /// The latest settings that were usable.
    prepared: Arc<Prepared>,
}

impl Remote {
    /// Checks the settings of the table at `path`. It does not use the network.
    pub fn new(path: &[&str], settings: &Endpoint) -> Result<Arc<Self>, Invalid> {
        let prepared = Prepared::new(settings).map_err(|invalid| {
            let inner = invalid.path.iter().map(String::as_str);
            Invalid::new(&path.iter().copied().chain(inner).collect::<Vec<_>>(), invalid.message.clone())
        })?;
        let mut settings = settings.clone();
        let has_files = settings.secrets_mut().any(|secret| secret.has_files());
        let state = Mutex::new(State { settings, prepared: Arc::new(prepared) });
        Ok(Arc::new(Self { name: path.join("."), has_files, state }))
    }

    /// A client with connections of its own, for this thread, which must run an actix system.
    pub fn client(self: &Arc<Self>) -> Rc<dyn Api> {
        Rc::new(Client::new(self.clone(), Transport::Pool))
    }

    /// The same for requests that are rare and safe to repeat: each goes through awc, on a connection of its own.
    pub fn one_off_client(self: &Arc<Self>) -> Rc<dyn Api> {
        Rc::new(Client::new(self.clone(), Transport::OneOff))
    }

    /// Takes this server's secrets out of `text`.
    pub fn redact(&self, text: &str) -> String {
        self.current().route.show(text)
    }

    /// The host and port of the proxy that requests go through, fit for a message.
    pub fn proxy(&self) -> Option<String> {
        self.current().route.proxy.as_ref().map(|proxy| self.redact(&proxy.address.to_string()))
    }

    pub(super) fn has_files(&self) -> bool {
        self.has_files
    }

    /// Reads the files again. The result is the same `Arc` for as long as they do not change.
    pub(super) fn current(&self) -> Arc<Prepared> {
        let mut state = self.state.lock();
        if self.has_files && state.settings.secrets_mut().map(|secret| secret.reload()).filter(|&new| new).count() > 0 {
            match Prepared::new(&state.settings) {
                Ok(prepared) => {
                    tracing::info!("{}: a secret's file has changed, and its new text is in use", self.name);
                    state.prepared = Arc::new(prepared);
                }
                Err(invalid) => {
                    tracing::warn!(
                        "{}: a secret's file has changed, but its old text stays in use: {invalid}",
                        self.name
                    );
                }
            }
        }
        state.prepared.clone()
    }
}
