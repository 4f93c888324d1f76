use std::fs;
use std::time::Duration;

use sluicebox_actors::port::OffsetSpec;

use super::*;

const COLORS: &str = include_str!("../../config/colors.toml");
const SECRET: &str = "hunter2\"\nname = 'Injected'";

fn parse(text: &str) -> Result<Config, ConfigError> {
    let environment = |name: &str| match name {
        "SECRET" => Some(SECRET.into()),
        "NESTED" => Some("${SECRET}".into()),
        "EMPTY" => Some(String::new()),
        _ => None,
    };
    Config::parse(Path::new("etc/job.toml"), text, &environment)
}

fn edited(from: &str, to: &str) -> String {
    assert!(COLORS.contains(from), "{from}");
    COLORS.replacen(from, to, 1)
}

/// Makes the edit, whose last line must be where the error points.
#[track_caller]
fn refused(from: &str, to: &str, says: &str) {
    let error = parse(&edited(from, to)).err().expect("it was accepted").0;
    let line = format!("{}{to}", COLORS.split(from).next().unwrap()).lines().count();
    assert!(error.starts_with(&format!("etc/job.toml:{line}: ")) && error.contains(says), "{error}");
    assert!(!error.contains("hunter2"), "{error}");
}

#[test]
fn the_example_becomes_the_engines_settings() {
    let text = edited("[redis]", "[limits]\nmax_keys = 1_000\nshutdown = '3s'\n[redis]\nstate_ttl = '2h'");
    let settings = parse(&text.replace("[source]", "[source]\nstart = 2026-01-31T09:00:00Z")).unwrap().settings();
    assert_eq!((settings.name.as_str(), settings.key.as_deref()), ("colors", Some("record.color")));
    assert_eq!((settings.limits.max_keys, settings.limits.shutdown), (1000, Duration::from_secs(3)));
    assert_eq!(settings.state_ttl, Some(Duration::from_secs(7200)));
    assert_eq!(settings.start, OffsetSpec::Time("2026-01-31T09:00:00Z".parse().unwrap()));
    assert_eq!((settings.rules.calls.len(), settings.rules.writes.len()), (2, 2));
}

#[test]
fn an_unknown_name_gets_its_line_and_the_nearest_valid_one() {
    refused("[redis]", "[reddis]", "did you mean `redis`?");
    refused("topic = \"colors\"", "topci = \"colors\"", "source.topci: unknown name `topci`: did you mean `topic`?");
    refused("topic = \"colors-control\"", "topic = 'c'\nbroker = 'b'", "did you mean `brokers`?");
    refused("type = \"stdout\"", "type = 'stdout'\ntopic = 'out'", "sinks.0.topic: unknown");
    refused("type = \"kafka\"", "type = 'kafak'", "did you mean `kafka`?");
    refused("[source]", "[source]\nscale = 'singel'", "did you mean `single`?");
    refused("clear_when", "clearwhen", "did you mean `clear_when`?");
    refused("value = \"calls.is_prime\"", "valeu = 'calls.is_prime'", "rules.writes.1.valeu");
}

#[test]
fn the_engines_findings_point_into_the_file() {
    refused("endpoint = \"math\"", "endpoint = 'maths'", "did you mean `math`?");
    refused("value = \"calls.square\"", "value = 'calls.sqare'", "did you mean `square`?");
    refused("record.value == 4", "record.value ==", "rules.clear_when");
    refused("record.color", "recrod.color", "source.key");
    refused("color:{{key}}:is_prime", "sluicebox:{{key}}", "rules.writes.1.key");
}

#[test]
fn wrong_values_say_what_is_expected() {
    refused("name = \"colors\"", "name = 'a:{b}'", "letters, digits");
    refused("name = \"colors\"", "name = colors", "not valid TOML");
    refused("[endpoints.math]", "[endpoints.math]\ntimeout = 10", "such as \"500ms\"");
    refused("[endpoints.math]", "[endpoints.math]\nattempts = -1", "whole number");
    refused("[endpoints.math]", "[endpoints.math]\nattempts = nan", "out of range");
    refused("[source]", "[source]\nstart = 'yesterday'", "`earliest`");
    refused("[source]", "[source]\nproperties = { 'enable.auto.commit' = true }", "finished records");
    refused("colors-control", "colors", "the source's own topic");
    refused("name = \"colors\"", "name = 'job'\nlimits.shutdown = '500000000000y'", "at most");
    refused("[[sinks]]", "[sinks]", "`[[sinks]]`");
    refused("body = \"{'value': record.value}\"", "body = { value = 'record.value' }", "an expression, all of it in");
    let error = parse(&edited("topic = \"colors\"\n", "")).err().unwrap().0;
    assert_eq!(error, "etc/job.toml:5: source: `topic` is missing");
    assert!(parse(&edited("[redis]\nurl", "#")).err().unwrap().0.contains("`[redis]` is missing"));
}

#[test]
fn a_character_that_only_looks_right_is_named() {
    refused("name = \"colors\"", "name\u{a0}= 'colors'", "column 5 holds a no-break space (U+00A0)");
    refused("name = \"colors\"", "name = 'colors'\u{a0}", "no-break space");
    refused("name = \"colors\"", "\u{2003}name = 'colors'", "an unusual space");
    refused("name = \"colors\"", "name = \u{201c}colors\u{201d}", "a curly quote");
}

#[test]
fn every_secret_setting_takes_a_reference_and_remembers_it() {
    let oauth2 = "oauth2 = { token_url = 'http://${A}', client_id = '${A}', client_secret = '${A}', \
                  scopes = ['${A}'], parameters.a = '${A}' }";
    let text = format!(
        "name = 'job'\nadmin.token = '${{A}}'\n\
         redis = {{ url = 'redis://${{A}}', sentinel = {{ master = '${{A}}', password = '${{A}}' }} }}\n\
         [source]\ntype = 'kafka'\nbrokers = '${{A}}'\ntopic = '${{A}}'\nproperties.client.id = '${{A}}'\n{oauth2}\n\
         [[sinks]]\ntype = 'kafka'\ntopic = 'out'\nbrokers = 'value'\n\
         [endpoints.api]\nurl = 'http://${{A}}'\nproxy = '${{A}}:1'\nheaders.a = '${{A}}'\n{oauth2}"
    );
    let mut sections = Config::parse(Path::new("job.toml"), &text, &|_| Some("value".into())).unwrap().sections;
    let mut secrets: Vec<_> = sections.endpoints.get_mut("api").unwrap().secrets_mut().map(|it| it.clone()).collect();
    let SinkSection::Kafka(sink) = sections.sinks.remove(0) else { panic!() };
    secrets.extend([sink.properties["client.id"].clone(), sink.oauth2.unwrap().client_secret]);
    secrets.extend([sections.source.topic().unwrap().brokers, sections.redis.unwrap().url]);
    assert_eq!(secrets.len(), 12);
    assert!(secrets.iter().all(|secret| secret.expose().contains("value") && secret.as_written().contains("${A}")));
    refused("[endpoints.math]", "[endpoints.math]\nheaders.a = ['hunter2']", "expected text in quotes");
    refused("[endpoints.math]", "[endpoints.math]\nproxy = true", "or false");
}

#[test]
fn the_admin_api_is_never_open_to_others() {
    refused("127.0.0.1:7171", "0.0.0.0:7171", "set `token`");
    refused("[admin]", "[admin]\ntoken = '${EMPTY}'", "not empty");
    refused("[admin]", "[admin]\nread_token = 'hunter2'", "without `token`");
    refused("[admin]", "[admin]\ntoken = 'hunter2'\nread_token = 'hunter2'", "must differ");
    parse(&edited("127.0.0.1:7171\"", "0.0.0.0:7171\"\ntoken = 'hunter2'")).unwrap();
}

#[test]
fn references_are_replaced_once_and_stay_text() {
    let oauth2 = "[endpoints.math]\noauth2 = { token_url = 'http://localhost/${EMPTY:-a}/${UNSET:-b}', \
                  client_id = '${NESTED} $${KEPT} $5', client_secret = '${SECRET}' }";
    let text = edited("[endpoints.math]", oauth2).replace("color:{{key}}:square", "${SECRET}:{{key}}");
    let sections = parse(&text).unwrap().sections;
    let oauth2 = sections.endpoints["math"].oauth2.as_ref().unwrap();
    assert_eq!(oauth2.token_url.expose(), "http://localhost/a/b");
    assert_eq!((oauth2.client_id.expose(), oauth2.client_secret.expose()), ("${SECRET} ${KEPT} $5", SECRET));
    assert_eq!((sections.name.as_str(), sections.rules.writes[0].key.as_str()), ("colors", "${SECRET}:{{key}}"));
}

#[test]
fn the_redactor_knows_the_endpoints_secrets() {
    let config = parse(&edited("http://localhost:5000", "http://localhost:5000/${SECRET}")).unwrap();
    assert_eq!(config.redactor().redact("GET /hunter2%22 at localhost"), "GET /${SECRET} at localhost");
}

#[test]
fn errors_echo_no_secret() {
    refused("[admin]", "[admin]\ntoken = '${UNSET}'", "UNSET is not set");
    refused("[admin]", "[admin]\ntoken = 'hunter2${'", "has no `}`");
    refused("[admin]", "[admin]\ntoken = '${file:absent}'", "etc/absent");
    refused("[admin]", "[admin]\ntoken = \"hunter2", "not valid TOML");
    refused("[endpoints.math]", "[endpoints.math]\nheaders = 'Bearer hunter2'", "expected a table");
    refused("[endpoints.math]", "[endpoints.math]\nattempts = '${SECRET}'", "whole number");
    refused("[endpoints.math]", "[endpoints.math]\nrate_limit = ['${SECRET}']", "`${SECRET}` is not a rate");
    refused("[source]", "[source]\nscale = '${SECRET}'", "unknown value `${SECRET}`");
    refused("http://localhost:5000", "ftp://me:hunter2@host", "endpoints.math.url");
    // A certificate or key itself, in place of its file's path.
    let pem = parse(&edited("http://localhost:5000\"", "https://localhost\"\nca = '${SECRET}'")).err().unwrap().0;
    assert!(pem.contains("cannot read etc/${SECRET}") && !pem.contains("hunter2"), "{pem}");
}

#[test]
fn files_are_found_beside_the_configuration_and_read_as_editors_save_them() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("job.toml");
    let text = "name = 'job'\n[source]\ntype = 'File'\npath = 'in.jsonl'\n[admin]\ntoken = '${file:token}'\n\
                [rules]\nfilter = '''\ntrue &&\ntrue'''";
    fs::write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    fs::write(directory.path().join("token"), "\u{feff}abc \r\n \r\n").unwrap();
    let sections = Config::load(&path).unwrap().sections;
    assert!(matches!(sections.source, SourceSection::File { path, .. } if path == directory.path().join("in.jsonl")));
    assert_eq!(sections.admin.unwrap().token.unwrap().expose(), "abc");
    assert_eq!(sections.rules.filter.unwrap(), "true &&\ntrue");
}

#[test]
fn the_sources_credentials_go_only_to_its_own_brokers() {
    let sinks = "type = 'kafka'\ntopic = 'a'\nproperties = { linger.ms = 5 }\n\
                 [[sinks]]\ntype = 'kafka'\ntopic = 'b'\nbrokers = 'other:9092'";
    let text = edited("type = \"stdout\"", sinks).replace("[source]", "[source]\nproperties.sasl.password = 'p'");
    let sections = parse(&text).unwrap().sections;
    let [SinkSection::Kafka(same), SinkSection::Kafka(other)] = &sections.sinks[..] else { panic!() };
    assert_eq!(same.brokers.expose(), "localhost:9092");
    assert_eq!(same.properties, [("sasl.password".into(), "p".into()), ("linger.ms".into(), "5".into())].into());
    assert!(other.properties.is_empty());
}

fn scale(source: &str, rules: &str) -> Result<Scale, String> {
    let text = format!("name = 'job'\nredis.url = 'redis://localhost'\n[source]\n{source}\n[rules]\n{rules}");
    parse(&text).map(|config| config.scale).map_err(|error| error.0)
}

#[test]
fn scale_follows_where_the_key_comes_from() {
    let kafka = |more: &str, rules| scale(&format!("type = 'kafka'\nbrokers = 'b:1'\ntopic = 't'\n{more}"), rules);
    let keyed = "watch = ['value']";
    assert_eq!(kafka("", keyed), Ok(Scale::Partitioned));
    assert_eq!(kafka("", ""), Ok(Scale::Partitioned));
    assert_eq!(kafka("key = 'message.key.id'", keyed), Ok(Scale::Partitioned));
    assert_eq!(kafka("key = 'record.id'", keyed), Ok(Scale::Single));
    assert_eq!(kafka("key = 'record.id'\nscale = 'Repartition'", keyed), Ok(Scale::Repartition));
    assert!(kafka("key = 'record.id'\nscale = 'partitioned'", keyed).unwrap_err().contains("several partitions"));
}

#[test]
fn keyed_rules_never_share_a_subscription() {
    let source = |more: &str| format!("type = 'pubsub'\nproject = 'project'\nsubscription = 'rows'\n{more}");
    let pubsub = |more, rules| scale(&source(more), rules);
    if !cfg!(feature = "google") {
        return assert!(pubsub("", "").unwrap_err().contains("needs the cargo feature `google`"));
    }
    assert_eq!(pubsub("", ""), Ok(Scale::Partitioned));
    assert_eq!(pubsub("", "watch = ['value']"), Ok(Scale::Single));
    assert!(pubsub("scale = 'partitioned'", "watch = ['value']").unwrap_err().contains("need `single`"));
    assert_eq!(pubsub("key = 'record.id'", ""), Ok(Scale::Single));
    assert!(pubsub("scale = 'repartition'", "").unwrap_err().contains("Kafka"));

    // Nor can live rules make it so.
    let shared = parse(include_str!("../../config/rows.toml")).unwrap().settings();
    let live = Settings { rules: parse_rules("body", "watch = ['text']").unwrap(), ..shared };
    assert!(pipeline::compile(&live).unwrap_err().message.contains("single"));
}

#[test]
fn rules_are_read_from_json_toml_or_a_whole_file() {
    let rules = parse(COLORS).unwrap().sections.rules;
    let json = serde_json::to_string(&rules).unwrap();
    for text in [COLORS, &json, &format!(" {{\"version\": 3, \"rules\": {json}}}"), &toml::to_string(&rules).unwrap()] {
        assert_eq!(parse_rules("body", text).unwrap(), rules);
    }
    assert_eq!(parse_rules("body", "# nothing").unwrap_err().0, "body: holds no rules");
    assert!(parse_rules("body", "\nwach = []").unwrap_err().0.starts_with("body:2: wach: unknown name"));
}
