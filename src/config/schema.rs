//! The JSON Schema of the config, for editors.

use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use schemars::{Schema, SchemaGenerator};
use serde_json::{Value, json};

use super::load::File;
use crate::handlers::{KINDS, Kind};

pub fn schema() -> Value {
    let mut generator = SchemaSettings::draft2020_12().into_generator();
    let forms: Vec<_> = KINDS.iter().flat_map(|kind| handler_forms(kind, &mut generator)).collect();
    let handler = json!({ "$ref": "#/$defs/Handler" });
    let pipeline = json!({ "anyOf": [{ "type": "array", "items": handler }, handler] });
    generator.definitions_mut().insert("Handler".into(), json!({ "anyOf": forms }));
    generator.definitions_mut().insert("Pipeline".into(), pipeline);
    for_toml(generator.into_root_schema_for::<File>())
}

/// The schema of one handler's options, with everything but pipelines inlined.
pub(super) fn options_schema(kind: &Kind) -> Value {
    let settings = SchemaSettings::draft2020_12().with(|s| s.inline_subschemas = true);
    for_toml((kind.schema)(&mut settings.into_generator()))
}

/// The schemas of a handler written as a table, and as a bare name if it requires no option.
fn handler_forms(kind: &Kind, generator: &mut SchemaGenerator) -> Vec<Value> {
    let mut table = (kind.schema)(generator).to_value();
    let name = json!({ "const": kind.name, "description": table["description"] });
    let mut required = table["required"].as_array().cloned().unwrap_or_default();
    let bare_name = required.is_empty().then(|| name.clone());
    required.push("type".into());
    table["required"] = required.into();
    table["properties"]["type"] = name;
    bare_name.into_iter().chain([table]).collect()
}

/// TOML has no null: a key that is unset is just absent.
fn for_toml(mut schema: Schema) -> Value {
    let mut drop_null = RecursiveTransform(|schema: &mut Schema| {
        let Some(keywords) = schema.as_object_mut() else { return };
        // An empty list as a default only stands for "unset".
        keywords.retain(|key, value| key != "default" || !(value.is_null() || *value == json!([])));
        for key in ["type", "enum", "anyOf"] {
            if let Some(Value::Array(choices)) = keywords.get_mut(key) {
                let is_null = |c: &Value| {
                    c.is_null() || c["type"] == "null" || (key == "type" && c == "null")
                };
                choices.retain(|choice| !is_null(choice));
            }
        }
    });
    drop_null.transform(&mut schema);
    schema.to_value()
}
