//! Logins to a real broker whose credentials change: OAuth2 tokens, and a password from a file.

use std::fs;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::json;

use crate::support::api::{Answer, Api};
use crate::support::broker::Broker;
use crate::support::colors::Colors;
use crate::support::redis::free_port;
use crate::support::sluicebox::Launch;
use crate::support::topic::Topic;
use crate::support::{eventually, eventually_eq};

const TOKEN_SECONDS: i64 = 10;

/// One test, because a broker takes long to start. It ends a connection whose token has expired.
#[test]
fn tokens_and_passwords_are_renewed() {
    let ([plain, controller, sasl], module) = ([(); 3].map(|()| free_port()), "org.apache.kafka.common.security");
    let settings = [
        format!("listeners=PLAINTEXT://127.0.0.1:{plain},CONTROLLER://127.0.0.1:{controller},SASL://127.0.0.1:{sasl}"),
        "listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL:SASL_PLAINTEXT".into(),
        "sasl.enabled.mechanisms=OAUTHBEARER,PLAIN".into(),
        "connections.max.reauth.ms=60000".into(),
        format!(
            "listener.name.sasl.oauthbearer.sasl.jaas.config={module}.oauthbearer.OAuthBearerLoginModule required \
             unsecuredLoginStringClaim_sub=\"broker\";"
        ),
        format!(
            "listener.name.sasl.plain.sasl.jaas.config={module}.plain.PlainLoginModule required \
             user_sluice=\"hunter2-new\";"
        ),
    ];
    let broker = Broker::with([plain, controller], settings.into());
    tokens_serve_every_client(&broker, sasl);
    a_password_is_read_again(&broker, sasl);
}

/// A pipeline with every kind of client: a source, a control topic, a sink, and a topic that it has to create.
fn pipeline(broker: &Broker, port: u16) -> (Colors, Topic) {
    let mut colors = Colors::waiting_at(&broker.address, 1);
    colors.control.send("ENABLED");
    let output = Topic::create_at(&broker.address, &format!("{}-output", colors.name()), 1, &[]);
    colors.set("source.brokers", format!("127.0.0.1:{port}"));
    colors.set("source.scale", "repartition");
    colors.set("source.properties.security.protocol", "SASL_PLAINTEXT");
    colors.set("sinks", vec![toml::toml! { type = "kafka" topic = (output.name.clone()) }]);
    colors.send("red", 3);
    (colors, output)
}

/// An unsigned JWT, which is what the broker's built-in validator takes.
fn token() -> Answer {
    let now = chrono::Utc::now().timestamp();
    let claims = json!({"sub": "sluice", "iat": now - 1, "exp": now + TOKEN_SECONDS + 1});
    let [header, claims] = [json!({"alg": "none"}), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    Answer::json(json!({"access_token": format!("{header}.{claims}."), "expires_in": TOKEN_SECONDS}))
}

fn tokens_serve_every_client(broker: &Broker, port: u16) {
    let tokens = Api::start(|_| Answer { status: 401, ..Answer::json(json!({"error": "invalid_client"})) });
    let (mut colors, output) = pipeline(broker, port);
    colors.set(
        "source.oauth2",
        toml::toml! { token_url = (tokens.url.clone()) client_id = "me" client_secret = "hunter2" },
    );
    let check = || Launch::new(&["check", "--connect", "job.toml"]).file("job.toml", colors.config.to_string());
    assert!(check().exits(1).stdout().contains("answered 401 (invalid_client); check `oauth2`"));
    tokens.answer(|_| token());
    check().exits(0);

    let mut sluicebox = colors.launch();
    eventually_eq(|| (colors.stored("red"), output.end()), ("9 True".into(), 1));
    let (issued, first_use) = (tokens.count(), std::time::Instant::now());
    eventually("the first tokens have expired", || first_use.elapsed().as_secs() as i64 > TOKEN_SECONDS + 1);
    colors.send("red", 5);
    eventually_eq(|| (colors.stored("red"), output.end()), ("25 True".into(), 2));
    assert!(tokens.count() > issued);
    sluicebox.stop();
}

fn a_password_is_read_again(broker: &Broker, port: u16) {
    let (mut colors, output) = pipeline(broker, port);
    for (name, value) in [("mechanism", "PLAIN"), ("username", "sluice"), ("password", "${file:password}")] {
        colors.set(&format!("source.properties.sasl.{name}"), value);
    }
    let sluicebox = Launch::run(&colors.config.to_string()).file("password", "hunter2-old").start();
    sluicebox.wait_for_log("`sasl.password`");
    fs::write(sluicebox.path("password"), "hunter2-new").unwrap();
    eventually_eq(|| (colors.stored("red"), output.end()), ("9 True".into(), 1));
    assert!(!sluicebox.stderr().contains("hunter2"));
}
