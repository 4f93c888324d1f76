//! Records that repeat one which their key is still working on.
//!
//! If that one succeeds they are unchanged, which Ingest can tell far more cheaply than the key. So it holds them back,
//! each with its place in the budget. They go to the key after all if it does not settle on that record, if anything
//! else is to reach it, or at the next checkpoint.

use super::session::Session;
use crate::key::KeyCommand;
use crate::key::directory::Follower;
use crate::port::KeyName;
use crate::rules::input::Delivery;
use crate::state::effects::{Admission, Event};

impl Session {
    /// Keeps each follower as a repeat if the key has settled on it, and otherwise sends it to the key.
    pub(super) fn settle_followers(&mut self, key: &KeyName, followers: Vec<Follower>) {
        for follower in followers {
            if let Some(kept) = self.keep(key, follower.signature, follower.message.size_bytes()) {
                *kept = follower.message;
                self.in_flight.finish(follower.id);
            } else {
                self.send_follower(key, follower);
            }
        }
    }

    pub(super) fn send_followers(&mut self, key: &KeyName) {
        for follower in self.routes.take_followers(key) {
            self.send_follower(key, follower);
        }
    }

    pub fn send_all_followers(&mut self) {
        for key in self.routes.take_followed() {
            self.send_followers(&key);
        }
    }

    fn send_follower(&mut self, key: &KeyName, Follower { id, signature, message }: Follower) {
        let event = Event::Record(self.ruleset.rules.admit(message, Delivery::Stream).1.into(), Admission::of(id));
        self.send_in_turn(key, id, Some(signature), KeyCommand::Event(event, None));
    }
}
