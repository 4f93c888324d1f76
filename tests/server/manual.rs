//! The docs against the product: their samples, and whether every setting and route is in them.

use std::fs;
use std::path::Path;

use serde_json::Value;
use sluicebox::config::Config;
use toml::Table;

use crate::support::certificates::Certificates;
use crate::support::colors::{example_config, piped, set};
use crate::support::sluicebox::{Launch, Sluicebox};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read(page: &str) -> String {
    fs::read_to_string(Path::new(ROOT).join(page)).unwrap()
}

/// The code blocks whose opening fence says exactly `kind`.
fn blocks(page: &str, kind: &str) -> Vec<String> {
    let text = read(page);
    let inside = text.split("```").skip(1).step_by(2);
    inside.filter_map(|block| Some(block.strip_prefix(kind)?.strip_prefix('\n')?.into())).collect()
}

/// Lays a sample that shows only a part of a file over the colors example, and declares the endpoints that it uses.
fn completed(sample: Table) -> Table {
    let mut config = example_config("colors.toml");
    config.remove("control");
    for (name, section) in sample {
        match (config.get_mut(&name), section) {
            (Some(toml::Value::Table(base)), toml::Value::Table(section)) if !section.contains_key("type") => {
                for (name, value) in section {
                    match (base.get_mut(&name), value) {
                        (Some(toml::Value::Table(known)), toml::Value::Table(more)) => known.extend(more),
                        (_, value) => base.extend([(name, value)]),
                    }
                }
            }
            (_, section) => config.extend([(name, section)]),
        }
    }
    let calls = config["rules"]["calls"].as_table().unwrap().values();
    let used = calls.filter_map(|call| call.get("endpoint")?.as_str());
    let names: Vec<String> =
        used.chain(config["endpoints"].as_table().unwrap().keys().map(|name| &**name)).map(Into::into).collect();
    for name in names {
        if config["endpoints"].get(&name).and_then(|endpoint| endpoint.get("url")).is_none() {
            set(&mut config, &format!("endpoints.{name}.url"), "https://api.example.com");
        }
    }
    config
}

#[test]
#[cfg_attr(not(all(feature = "google", feature = "registry")), ignore = "the samples use every feature")]
fn every_configuration_sample_is_valid() {
    let docs = fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.chain(fs::read_dir(ROOT).unwrap().map(|entry| entry.unwrap().path()));
    let certificates = Certificates::new();
    let mut checked = 0;
    for page in pages.filter(|path| path.extension().is_some_and(|extension| extension == "md")) {
        for sample in blocks(page.to_str().unwrap(), "toml") {
            // A secret file is read as a variable, since its path is not this machine's.
            let text = sample.replace("${file:", "${FILE:-");
            let table: Table = text.parse().unwrap_or_else(|error| panic!("{}: {error}", page.display()));
            let text = if table.contains_key("name") { text } else { completed(table).to_string() };
            let environment = |name: &str| (name != "FILE").then(|| name.to_lowercase().replace('_', "-"));
            if let Err(error) = Config::parse(&certificates.file("sample.toml"), &text, &environment) {
                panic!("{error}\nin this sample of {}:\n{sample}", page.display());
            }
            checked += 1;
        }
    }
    assert!(checked >= 10);
}

#[test]
fn getting_started_shows_what_really_happens() {
    let block = |kind| blocks("docs/getting-started.md", kind).remove(0);
    let launch = |arguments| Launch::new(arguments).file("first.toml", block("toml"));
    launch(&["test", "first.toml"]).file("first.cases.toml", block("toml cases")).exits(0);

    let records = [3, 3, 7].map(|value| crate::support::colors::record("red", value)).join("\n");
    let preview = launch(&["preview", "first.toml", "--file", "in.jsonl"]).file("in.jsonl", records).exits(0).stdout();
    let shown = block("text");
    assert!(preview.lines().all(|line| shown.lines().any(|shown| shown == line)), "{preview}");
}

fn collect_settings(schema: &Value, names: &mut Vec<String>) {
    let properties = schema["properties"].as_object().filter(|_| schema["type"] == "object").into_iter().flatten();
    names.extend(properties.map(|(name, _)| name.clone()));
    let inner = schema.as_object().into_iter().flat_map(|fields| fields.values());
    inner.chain(schema.as_array().into_iter().flatten()).for_each(|inner| collect_settings(inner, names));
}

#[test]
fn the_schema_shows_the_file_as_it_is_written_and_every_setting_is_documented() {
    let mut schema: Value = serde_json::from_str(&Launch::new(&["schema"]).exits(0).stdout()).unwrap();
    let kafka = &schema["$defs"]["SourceSection"]["oneOf"][0];
    assert_eq!(
        (&kafka["properties"]["type"]["const"], &kafka["additionalProperties"]),
        (&"kafka".into(), &false.into())
    );

    schema["$defs"].as_object_mut().unwrap().retain(|name, _| !["Rules", "Call", "Batch", "Write"].contains(&&**name));
    let mut names = Vec::new();
    collect_settings(&schema, &mut names);
    let manual = read("docs/configuration.md") + &read("docs/endpoints.md") + &read("docs/formats.md");
    names.retain(|name| {
        ![format!("`{name}`"), format!("[{name}"), format!("{name} =")].iter().any(|it| manual.contains(it))
    });
    assert!(names.is_empty(), "not documented: {names:?}");
}

#[test]
fn every_route_is_documented_and_its_description_is_whole() {
    let description = Sluicebox::run(&piped("http://127.0.0.1:1").to_string()).get("/openapi.json");
    let manual = read("docs/operations.md");
    for path in description["paths"].as_object().unwrap().keys().filter(|path| !path.starts_with("/assets")) {
        assert!(manual.contains(&format!("{path}`")) || manual.contains(&format!("{path}?")), "{path}");
    }
    let text = description.to_string();
    let references: Vec<&str> = text.split("\"$ref\":\"#").skip(1).filter_map(|rest| rest.split('"').next()).collect();
    assert!(references.contains(&"/components/schemas/Status"));
    assert!(references.iter().all(|pointer| description.pointer(pointer).is_some()));
}
