//! The built binary, as its users meet it.

mod admin;
mod backfill;
mod before_deploying;
mod calls;
mod colors;
mod crashes;
mod ctl;
mod demo;
mod endpoints;
mod examples;
mod files;
mod https;
mod letters;
mod live_rules;
mod manual;
mod proxies;
mod repairs;
mod requests;
mod search;
mod secrets;
mod start_up;
mod whole_pipeline;
