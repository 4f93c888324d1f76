//! A subscription's settings, and whether it can be read.

use std::error::Error as _;
use std::pin::pin;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use google_cloud_auth::credentials::Credentials;
use google_cloud_pubsub::Error;
use google_cloud_pubsub::client::Subscriber;
use http::uri::PathAndQuery;
use schemars::JsonSchema;
use serde::Deserialize;
use sluicebox_actors::rules::spec::Invalid;
use tokio::time::{sleep, timeout};
use tonic::client::Grpc;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};
use tonic_prost::ProstCodec;

use super::attempts;
use crate::connector::google::access::{
    CREDENTIALS_ADVICE, ProbeError, credentials, endpoint_or, headers, root_cause, validate_endpoint,
};

const CHECK_DEADLINE: Duration = Duration::from_secs(5);
/// A stream that lasts this long was not refused.
const TRIAL: Duration = Duration::from_secs(3);
const CONSUME: &str = "pubsub.subscriptions.consume";

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PubSubSettings {
    /// The id of the Google Cloud project.
    pub project: String,
    /// The id of an existing pull subscription.
    pub subscription: String,
    /// `http://HOST:PORT` for an emulator, which gets no credentials; or one of Google's regional `https://` hosts.
    pub endpoint: Option<String>,
}

impl PubSubSettings {
    pub fn validate(&self) -> Result<(), Invalid> {
        for (name, id) in [("project", &self.project), ("subscription", &self.subscription)] {
            if id.is_empty() || id.contains(|c: char| c == '/' || !c.is_ascii_graphic()) {
                return Err(Invalid::new(&[name], format!("expected the {name}'s id alone, with no `/` or space")));
            }
        }
        validate_endpoint(self.endpoint.as_deref())
    }

    pub(super) fn url(&self) -> url::Url {
        endpoint_or(self.endpoint.as_deref(), "https://pubsub.googleapis.com")
    }

    /// For `/status` and the log.
    pub(super) fn subject(&self) -> String {
        format!("pubsub subscription {}", self.subscription)
    }
}

/// Tries the server, the credentials and the subscription, and takes no message.
pub async fn probe_subscription(settings: &PubSubSettings) -> Result<(), ProbeError> {
    Subscription::open(settings).await.map(drop).map_err(|error| error.about(&settings.subject()))
}

/// `TestIamPermissionsRequest`, and without permissions `GetSubscriptionRequest`.
#[derive(prost::Message)]
struct Question {
    #[prost(string, tag = 1)]
    resource: String,
    #[prost(string, repeated, tag = 2)]
    permissions: Vec<String>,
}

/// The first field of either answer: the permissions granted, or the subscription's name.
#[derive(prost::Message)]
struct Answer {
    #[prost(string, repeated, tag = 1)]
    found: Vec<String>,
}

/// `StreamingPullRequest`.
#[derive(prost::Message)]
struct StreamRequest {
    #[prost(string, tag = 1)]
    subscription: String,
    #[prost(int32, tag = 5)]
    ack_deadline_seconds: i32,
    #[prost(int64, tag = 7)]
    max_outstanding_messages: i64,
}

/// A subscription that was there when it was opened.
pub struct Subscription {
    pub name: String,
    endpoint: String,
    credentials: Credentials,
    /// Google's own admin client speaks REST, which says nothing about the gRPC that messages come by.
    channel: Channel,
}

impl Subscription {
    pub async fn open(settings: &PubSubSettings) -> Result<Self, ProbeError> {
        let url = settings.url();
        let endpoint = url.origin().ascii_serialization();
        let channel = Endpoint::new(endpoint.clone()).map_err(|error| ProbeError::Definite(root_cause(&error)))?;
        let name = format!("projects/{}/subscriptions/{}", settings.project, settings.subscription);
        let subscription = Self { name, endpoint, credentials: credentials(&url)?, channel: channel.connect_lazy() };
        subscription.check().await.map(|()| subscription)
    }

    pub async fn subscriber(&self) -> Result<Subscriber, ProbeError> {
        let credentials = attempts::counted(self.credentials.clone());
        let builder = Subscriber::builder().with_endpoint(&self.endpoint).with_credentials(credentials);
        builder.build().await.map_err(|error| ProbeError::Definite(root_cause(&error)))
    }

    pub async fn check(&self) -> Result<(), ProbeError> {
        let mut answer = self.ask("/google.pubsub.v1.Subscriber/GetSubscription", None).await?;
        // The subscriber role may consume a subscription, but not look at it. Emulators lack the second call.
        if answer.as_ref().is_err_and(|status| status.code() == Code::PermissionDenied) {
            answer = self.ask("/google.iam.v1.IAMPolicy/TestIamPermissions", Some(CONSUME)).await?;
            if answer.as_ref().is_ok_and(|answer| answer.found.is_empty()) {
                return Err(self.classify(Code::PermissionDenied, ""));
            }
        }
        answer.map(drop).map_err(|status| self.explain_status(&status))
    }

    /// Opens a stream for a moment, to learn why streams are refused. If this one is not, it may hold back one message
    /// for ten seconds, so it is no routine check.
    pub async fn try_stream(&self) -> Result<(), ProbeError> {
        let first =
            StreamRequest { subscription: self.name.clone(), ack_deadline_seconds: 10, max_outstanding_messages: 1 };
        // Ending the requests ends the stream in good order.
        let mut request = Request::new(stream::iter([first]).chain(stream::pending()).take_until(sleep(TRIAL)));
        *request.metadata_mut() = MetadataMap::from_headers(headers(&self.credentials).await?);
        let mut client = Grpc::new(self.channel.clone());
        let call = async {
            client.ready().await.map_err(|error| Status::from_error(error.into()))?;
            let path = PathAndQuery::from_static("/google.pubsub.v1.Subscriber/StreamingPull");
            let mut replies = client.streaming(request, path, ProstCodec::<_, ()>::default()).await?.into_inner();
            while replies.message().await?.is_some() {}
            Ok(())
        };
        let mut call = pin!(call);
        if let Ok(ended) = timeout(TRIAL, &mut call).await {
            return ended.map_err(|status| self.explain_status(&status));
        }
        let _ = timeout(TRIAL, call).await;
        Ok(())
    }

    fn explain_status(&self, status: &Status) -> ProbeError {
        match status.source() {
            Some(cause) => self.classify(Code::Unavailable, &root_cause(cause)),
            None => self.classify(status.code(), status.message()),
        }
    }

    async fn ask(&self, path: &'static str, permission: Option<&str>) -> Result<Result<Answer, Status>, ProbeError> {
        let question =
            Question { resource: self.name.clone(), permissions: Vec::from_iter(permission.map(Into::into)) };
        let mut request = Request::new(question);
        *request.metadata_mut() = MetadataMap::from_headers(headers(&self.credentials).await?);
        let mut client = Grpc::new(self.channel.clone());
        let call = async {
            client.ready().await.map_err(|error| Status::from_error(error.into()))?;
            let response = client.unary(request, PathAndQuery::from_static(path), ProstCodec::default()).await?;
            Ok(response.into_inner())
        };
        timeout(CHECK_DEADLINE, call).await.map_err(|_| self.classify(Code::DeadlineExceeded, "no answer in time"))
    }

    pub fn explain(&self, error: &Error) -> ProbeError {
        match error.status() {
            Some(status) => self.classify(Code::from(status.code as i32), &status.message),
            None => self.classify(Code::Unavailable, &root_cause(error)),
        }
    }

    fn classify(&self, code: Code, message: &str) -> ProbeError {
        let Self { name, endpoint, .. } = self;
        ProbeError::Definite(match code {
            Code::NotFound => format!("{name} does not exist; create it first"),
            Code::PermissionDenied => format!("no permission to read {name}; grant roles/pubsub.subscriber"),
            Code::Unauthenticated => format!("{message}; {CREDENTIALS_ADVICE}"),
            Code::InvalidArgument | Code::FailedPrecondition => message.into(),
            Code::ResourceExhausted => {
                return ProbeError::Unreachable(format!("out of quota: {message}; check the project's Pub/Sub quotas"));
            }
            _ => return ProbeError::Unreachable(format!("{endpoint}: {message}; check `endpoint` and the network")),
        })
    }
}
