//! Rules that can be played when nobody knows the answers.

use sluicebox_actors::rules::Rules;
use sluicebox_actors::rules::spec::{CallSpec, RulesSpec, WriteSpec};

/// The same rules, with whatever looks inside an answer replaced by something that changes at least as often. They call
/// for every change, and nothing in them depends on time.
pub fn without_answers(spec: &RulesSpec, compiled: &Rules) -> RulesSpec {
    let mut rules = RulesSpec { coalesce: Some(false), ..spec.clone() };
    let names: Vec<&String> = spec.calls.keys().collect();
    for (call, compiled) in rules.calls.values_mut().zip(&compiled.calls) {
        if !compiled.after.is_empty() {
            let for_each = call.for_each.clone().filter(|list| has_known_length(list, spec));
            let text =
                format!("{:?}", (&call.path, &call.query, &call.headers, &call.form, &call.body, &call.for_each));
            // An item of an answer stands for that answer, so the other items' calls are not counted again.
            let is_in_item = |name: &str| for_each.as_deref().is_some_and(|list| result_named(list) == Some(name));
            let results = compiled.after.iter().map(|&read| names[read]).filter(|name| !is_in_item(name));
            let roots = ["record", "previous", "key", "message"].into_iter().filter(|root| mentions(&text, root));
            let of_item = ["item", "index"].into_iter().filter(|root| for_each.is_some() && mentions(&text, root));
            let parts = results.map(|name| format!("calls['{name}']")).chain(roots.chain(of_item).map(Into::into));
            *call = CallSpec {
                body: Some(format!("[{}]", parts.collect::<Vec<_>>().join(", "))),
                when: call.when.take().filter(|when| !mentions(when, "calls")),
                watch: call.watch.take(),
                fallback: call.fallback.take(),
                for_each,
                ..CallSpec::default()
            };
        }
        (call.result, call.batch, call.retry_when) = (None, None, None);
        (call.debounce, call.max_age) = (None, None);
    }

    // A record whose results change is `changed` already, by its calls.
    rules.output.take_if(|output| mentions(output, "calls"));
    rules.writes.retain_mut(|write| {
        let had_fields = !write.fields.is_empty();
        write.fields.retain(|name, value| !mentions(name, "calls") && !mentions(value, "calls"));
        write.ttl = None;
        let WriteSpec { key, value, member, score, longitude, latitude, vector, attributes, when, for_each, .. } =
            &*write;
        let settings = [value, member, score, longitude, latitude, vector, attributes, when, for_each];
        let reads_answer = settings.into_iter().flatten().chain([key]).any(|text| mentions(text, "calls"));
        !reads_answer && had_fields != write.fields.is_empty()
    });
    if compiled.needs_key {
        // What was taken out may have been the only use of the key, without which no record is compared.
        rules.writes.push(WriteSpec {
            // With the hash tag that a Cluster wants.
            key: "preview:{{{key}}}".into(),
            value: Some("null".into()),
            ..WriteSpec::default()
        });
    }
    rules
}

/// Whether the records alone tell how many items a `for_each` has: it reads no answer, or it is the list of results of
/// another call for which that holds.
pub fn has_known_length(list: &str, spec: &RulesSpec) -> bool {
    match result_named(list).and_then(|name| spec.calls.get(name)) {
        Some(call) => call.for_each.as_deref().is_some_and(|list| has_known_length(list, spec)),
        None => !mentions(list, "calls"),
    }
}

fn result_named(expression: &str) -> Option<&str> {
    expression.trim().strip_prefix("calls.")
}

fn mentions(expression: &str, variable: &str) -> bool {
    let words = expression.split(|c: char| !c.is_alphanumeric() && !matches!(c, '_' | '.'));
    words.filter_map(|path| path.split('.').next()).any(|root| root == variable)
}
