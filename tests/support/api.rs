//! An HTTP API inside the test, which records its calls and can hold, fail or delay them.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::sleep;

/// A larger one gets 413, as from BigQuery.
const LARGEST_BODY: usize = 10_000_000;

#[derive(Debug, Clone)]
pub struct Call {
    pub method: String,
    pub path: String,
    pub query: BTreeMap<String, String>,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    /// Null unless it is JSON.
    pub body: Value,
    /// The body as it came.
    pub text: String,
}

#[derive(Debug, Clone)]
pub struct Answer {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
    pub delay: Duration,
}

impl Answer {
    pub fn text(body: impl ToString) -> Self {
        Self { status: 200, headers: Vec::new(), body: body.to_string(), delay: Duration::ZERO }
    }

    pub fn json(body: Value) -> Self {
        Self { headers: vec![("content-type", "application/json".into())], ..Self::text(body) }
    }

    pub fn status(status: u16) -> Self {
        Self { status, ..Self::text("") }
    }

    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }
}

type Script<T> = Arc<dyn Fn(&Call) -> T + Send + Sync>;

struct State {
    calls: Vec<Call>,
    answer: Script<Answer>,
    hold: Script<bool>,
}

/// Stops when dropped.
pub struct Api {
    pub url: String,
    state: Arc<Mutex<State>>,
    system: actix::System,
}

impl Api {
    pub fn start(answer: impl Fn(&Call) -> Answer + Send + Sync + 'static) -> Self {
        Self::launch(None, Arc::new(answer))
    }

    pub fn start_tls(tls: rustls::ServerConfig, answer: impl Fn(&Call) -> Answer + Send + Sync + 'static) -> Self {
        Self::launch(Some(tls), Arc::new(answer))
    }

    fn launch(tls: Option<rustls::ServerConfig>, answer: Script<Answer>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { calls: Vec::new(), answer, hold: Arc::new(|_| false) }));
        let data = web::Data::from(state.clone());
        let (started, system) = mpsc::channel();
        thread::spawn(move || {
            let runner = actix::System::new();
            runner.block_on(async {
                let app = move || {
                    App::new()
                        .app_data(data.clone())
                        .app_data(web::PayloadConfig::new(LARGEST_BODY))
                        .default_service(web::to(respond))
                };
                // Without a time limit, since a client that is short of CPU would get a 408.
                let server = HttpServer::new(app).workers(1).disable_signals().client_request_timeout(Duration::ZERO);
                let server = match tls {
                    Some(tls) => server.listen_rustls_0_23(listener, tls),
                    None => server.listen(listener),
                };
                actix::spawn(server.unwrap().run());
                started.send(actix::System::current()).unwrap();
            });
            runner.run()
        });
        Self { url, state, system: system.recv().unwrap() }
    }

    /// Replaces the script, also for the calls that are held.
    pub fn answer(&self, answer: impl Fn(&Call) -> Answer + Send + Sync + 'static) {
        self.state.lock().answer = Arc::new(answer);
    }

    /// Keeps these calls waiting until the next `hold` or `release`.
    pub fn hold(&self, which: impl Fn(&Call) -> bool + Send + Sync + 'static) {
        self.state.lock().hold = Arc::new(which);
    }

    pub fn release(&self) {
        self.hold(|_| false);
    }

    /// Every call that has arrived, answered or not, in order.
    pub fn calls(&self) -> Vec<Call> {
        self.state.lock().calls.clone()
    }

    pub fn count(&self) -> usize {
        self.state.lock().calls.len()
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        self.system.stop();
    }
}

async fn respond(request: HttpRequest, body: web::Bytes, state: web::Data<Mutex<State>>) -> HttpResponse {
    let headers = request.headers().iter();
    let call = Call {
        method: request.method().to_string(),
        path: request.uri().path().into(),
        query: url::form_urlencoded::parse(request.query_string().as_bytes()).into_owned().collect(),
        headers: headers.map(|(name, value)| (name.to_string(), value.to_str().unwrap().into())).collect(),
        body: serde_json::from_slice(&body).unwrap_or_default(),
        text: String::from_utf8_lossy(&body).into(),
    };
    state.lock().calls.push(call.clone());
    let is_held = || (state.lock().hold)(&call);
    while is_held() {
        sleep(Duration::from_millis(5)).await;
    }
    let script = state.lock().answer.clone();
    let answer = script(&call);
    if !answer.delay.is_zero() {
        sleep(answer.delay).await;
    }
    let mut response = HttpResponse::build(StatusCode::from_u16(answer.status).unwrap());
    for header in answer.headers {
        response.insert_header(header);
    }
    response.body(answer.body)
}
