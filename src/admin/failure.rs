//! The one shape of an error reply.

use actix_web::HttpResponse;
use actix_web::http::{StatusCode, header};
use schemars::JsonSchema;
use serde::Serialize;
use sluicebox_actors::pipeline::Error;
use sluicebox_actors::rules::spec::Invalid;

use crate::config::document::describe;

#[derive(Debug, Serialize, JsonSchema)]
pub struct Failure {
    #[serde(skip)]
    pub status: StatusCode,
    /// What is wrong, and what to do about it.
    pub error: String,
    /// The line of the body where the mistake is, for rules in TOML.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<usize>,
}

impl Failure {
    pub fn new(status: StatusCode, error: impl Into<String>) -> Self {
        Self { status, error: error.into(), line: None }
    }

    pub fn bad_request(error: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }

    pub fn invalid(error: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, error)
    }

    pub fn unavailable(error: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
    }

    pub fn into_response(self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status);
        if self.status == StatusCode::UNAUTHORIZED {
            response.insert_header((header::WWW_AUTHENTICATE, "Bearer"));
        }
        response.json(self)
    }
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        Self::invalid(describe(&invalid))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(invalid) => invalid.into(),
            Error::NotFound(error) => Self::new(StatusCode::NOT_FOUND, error),
            Error::Conflict(error) => Self::new(StatusCode::CONFLICT, error),
            Error::Unavailable(error) => Self::unavailable(error),
        }
    }
}
