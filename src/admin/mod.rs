//! The admin API and the dashboard. They have a thread of their own, so that they answer however busy the actors are.

mod dashboard;
mod failure;
mod guard;
mod openapi;
mod route;
mod routes;

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock};
use std::{io, thread};

use actix_web::http::{StatusCode, header};
use actix_web::middleware::DefaultHeaders;
use actix_web::{App, HttpServer, web};
use sluicebox_actors::blockers::Blockers;
use sluicebox_actors::pipeline::Pipeline;
use sluicebox_actors::view::{PipelineStatus, Role, Status};

use self::failure::Failure;
use self::route::Route;
use crate::config::{AdminSection, Config};
use crate::connector::redis::STANDING_BY;
use crate::watch::list_blockers;

const CONTENT_POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// What the API speaks for. It exists before the pipeline does, which may have to wait for Redis.
pub struct Instance {
    pub config: Config,
    pub blockers: Blockers,
    pub pipeline: OnceLock<Pipeline>,
}

impl Instance {
    pub fn status(&self) -> Status {
        self.pipeline.get().map(Pipeline::status).unwrap_or_else(|| Status {
            name: self.config.sections.name.clone(),
            gate_reason: "starting".into(),
            role: if self.blockers.list().iter().any(|blocker| blocker.subject == STANDING_BY) {
                Role::Standby
            } else {
                Role::Starting
            },
            blocked: self.blockers.list(),
            ..Status::default()
        })
    }

    fn whole_status(&self) -> PipelineStatus {
        self.pipeline.get().map(Pipeline::whole_status).unwrap_or_else(|| {
            PipelineStatus::before_start(self.status(), &self.config.settings().instance_name, chrono::Utc::now())
        })
    }

    fn admin(&self) -> AdminSection {
        self.config.sections.admin.clone().unwrap_or_default()
    }

    fn not_ready(&self) -> Failure {
        Failure::unavailable(format!("still starting. {}", list_blockers(&self.blockers.list())).trim_end())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot serve the admin API on {0}: {1}; `admin.listen` sets another address")]
pub struct ListenError(SocketAddr, io::Error);

/// Serves until the process ends, and returns the address.
pub fn serve(instance: Arc<Instance>) -> Result<SocketAddr, ListenError> {
    let wanted = instance.admin().listen.0;
    let address = spawn(instance, wanted).map_err(|error| ListenError(wanted, error))?;
    tracing::info!("admin API and dashboard on http://{address}/");
    Ok(address)
}

fn spawn(instance: Arc<Instance>, address: SocketAddr) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind(address)?;
    let address = listener.local_addr()?;
    let app = move || {
        let headers = DefaultHeaders::new()
            .add((header::CONTENT_SECURITY_POLICY, CONTENT_POLICY))
            .add((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
            .add((header::CACHE_CONTROL, "no-store"));
        App::new().wrap(headers).configure(|app| mount(app, &instance))
    };
    let server = async move || HttpServer::new(app).workers(1).disable_signals().listen(listener)?.run().await;
    thread::Builder::new()
        .name("admin".into())
        .spawn(move || actix::System::new().block_on(server()).expect("the admin API stopped"))?;
    Ok(address)
}

fn mount(app: &mut web::ServiceConfig, instance: &Arc<Instance>) {
    let mut by_path = BTreeMap::<_, Vec<Route>>::new();
    for route in routes::table() {
        by_path.entry(route.path).or_default().push(route);
    }
    for (path, routes) in by_path {
        let allowed = routes.iter().map(|route| route.method.as_str()).collect::<Vec<_>>().join(", ");
        let wrong_method = move || {
            let failure = Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route takes {allowed}"));
            let allow = (header::ALLOW, allowed.clone());
            async move { actix_web::Responder::customize(failure.into_response()).insert_header(allow) }
        };
        // A key may be empty.
        let mut resource = web::resource(path.replace("{key}", "{key:[^/]*}")).default_service(web::to(wrong_method));
        for Route { method, access, handler, .. } in routes {
            let instance = instance.clone();
            let handle = move |request, payload| handler(access, instance.clone(), request, payload);
            resource = resource.route(web::method(method).to(handle));
        }
        app.service(resource);
    }
    let unknown = "no such route: /openapi.json lists them, and a `/` in a key is written %2F";
    app.default_service(web::to(move || async move { Failure::new(StatusCode::NOT_FOUND, unknown).into_response() }));
}
