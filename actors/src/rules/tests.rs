//! What compiling the rules refuses, and what it concludes.

use crate::testing::{COLORS, compile_with};

#[test]
fn mistakes_in_the_rules_are_refused_with_their_place() {
    let call = |settings: &str| format!("calls.a = {{ endpoint = 'api', {settings} }}");
    for (rules, expected) in [
        (
            "calls.a = { endpoint = 'apy' }".into(),
            "rules.calls.a.endpoint: there is no endpoint `apy`: did you mean `api`?",
        ),
        (call("body = 'calls.b' }\ncalls.b = { endpoint = 'api', body = 'calls.a'"), "rules.calls.a: a cycle"),
        (call("path = '.evil.example/'"), "rules.calls.a.path: must start with `/`"),
        (call("path = '/%2e%2E/admin'"), "rules.calls.a.path: `..` would leave"),
        (call("path = '/{{key}}', body = '1', batch = {}"), "rules.calls.a.batch: a batch shares one URL"),
        ("filter = 'calls.a'".into(), "rules.filter: `calls` is not a variable here"),
        ("watch = ['a..b']".into(), "rules.watch: `a..b` is not a path"),
        ("writes = [{ key = 'same', value = '1' }]".into(), "rules.writes.0.key: needs a hole"),
        (
            "writes = [{ key = 'sluicebox:{{key}}', value = '1' }]".into(),
            "rules.writes.0.key: names under `sluicebox:`",
        ),
        ("writes = [{ key = '{{key}}', fields = { a = '1' } }, { key = '{{key}}', fields = { b = '1' }, ttl = '1s' }]".into(), "rules.writes.1.ttl: a hash expires whole"),
        ("writes = [{ key = '{{key}}' }]".into(), "rules.writes.0: needs either `value`"),
        (format!("watch = ['{}']", "a".repeat(70_000)), "rules: there are 70014 bytes"),
    ] {
        let error = compile_with(&rules, |_| ()).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
    let on_cluster = |settings: &mut crate::settings::Settings| settings.hash_tags = true;
    assert!(compile_with(COLORS, on_cluster).unwrap_err().message.contains("hash tag"));
    assert!(compile_with(&COLORS.replace("{{key}}", "{{{key}}}"), on_cluster).is_ok());
}
