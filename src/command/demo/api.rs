//! The colors job's API, as `config/colors_api.py` has it, so that the demo needs no Python.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use actix_web::error::{ErrorBadRequest, ErrorServiceUnavailable};
use actix_web::{App, HttpServer, web};
use serde::Deserialize;

#[derive(Deserialize)]
struct Question {
    value: i32,
}

/// While it is set, every call is answered with 503.
#[derive(Clone, Default)]
pub struct Outage(Arc<AtomicBool>);

impl Outage {
    pub fn set(&self, is_down: bool) {
        self.0.store(is_down, Ordering::Relaxed);
    }
}

/// Serves on a free loopback port until the process ends, and returns its URL.
pub fn serve(outage: Outage) -> io::Result<String> {
    let app = move || {
        App::new()
            .app_data(web::Data::new(outage.clone()))
            .app_data(web::JsonConfig::default().error_handler(|_, _| ErrorBadRequest("expected an integer")))
            .route("/square", web::post().to(square))
            .route("/is_prime", web::post().to(is_prime))
    };
    let server = HttpServer::new(app).workers(1).disable_signals().bind("127.0.0.1:0")?;
    let url = format!("http://{}", server.addrs()[0]);
    actix::spawn(server.run());
    Ok(url)
}

async fn square(question: web::Json<Question>, outage: web::Data<Outage>) -> actix_web::Result<String> {
    think(&outage).await?;
    Ok(i64::from(question.value).pow(2).to_string())
}

async fn is_prime(question: web::Json<Question>, outage: web::Data<Outage>) -> actix_web::Result<&'static str> {
    think(&outage).await?;
    let value = question.value;
    Ok(if value > 1 && (2..=value.isqrt()).all(|divisor| value % divisor != 0) { "True" } else { "False" })
}

/// A real API takes its time, and is not always there.
async fn think(outage: &Outage) -> actix_web::Result<()> {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(5..30))).await;
    if outage.0.load(Ordering::Relaxed) { Err(ErrorServiceUnavailable("down for the demo")) } else { Ok(()) }
}
