//! Each handler's reference documentation, built from the schema of its options.

use serde_json::Value;

use super::schema::options_schema;
use crate::handlers::Kind;

pub struct HandlerReference {
    /// Paragraphs, each on one line. The first is a summary.
    pub description: Vec<String>,
    pub options: Vec<OptionReference>,
    /// A whole config.
    pub example: String,
}

pub struct OptionReference {
    /// The keys of the tables in a list are named `routes[].sni`.
    pub name: String,
    pub takes: String,
    pub default: Option<String>,
    pub is_required: bool,
    pub description: String,
}

impl HandlerReference {
    pub fn of(kind: &Kind) -> Self {
        let schema = options_schema(kind);
        let pipeline = kind.example;
        Self {
            description: paragraphs(&schema),
            options: options("", &schema),
            example: format!(
                "[listener.example]\nbind = \"127.0.0.1:9000\"\npipeline = {pipeline}\n"
            ),
        }
    }

    pub fn summary(&self) -> &str {
        self.description.first().map_or("", String::as_str)
    }
}

fn paragraphs(schema: &Value) -> Vec<String> {
    let text = schema["description"].as_str().unwrap_or_default();
    text.split("\n\n").map(|paragraph| paragraph.replace('\n', " ")).collect()
}

fn options(prefix: &str, table: &Value) -> Vec<OptionReference> {
    let mut all = Vec::new();
    for (key, schema) in table["properties"].as_object().into_iter().flatten() {
        all.push(OptionReference {
            name: format!("{prefix}{key}"),
            takes: takes(schema),
            default: schema.get("default").map(Value::to_string),
            is_required: list(&table["required"]).iter().any(|required| required == key),
            description: paragraphs(schema).join(" "),
        });
        let item = &schema["anyOf"][0]["items"];
        if item.get("title").is_none() {
            all.extend(options(&format!("{prefix}{key}[]."), item));
        }
    }
    all
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The kind of value, in the words of the configuration page.
fn takes(schema: &Value) -> String {
    if let Some(word) = schema["title"].as_str() {
        return word.into();
    }
    let documented = list(&schema["oneOf"]).iter().map(|choice| &choice["const"]);
    let words: Vec<_> = documented.chain(list(&schema["enum"])).map(Value::to_string).collect();
    if !words.is_empty() {
        return words.join(", ");
    }
    if let Some(form) = list(&schema["anyOf"]).first() {
        return takes(form);
    }
    match list(&schema["type"]).first().unwrap_or(&schema["type"]).as_str() {
        Some("array") => format!("{} list", takes(&schema["items"])),
        Some("integer") => "number".into(),
        Some("boolean") => "true, false".into(),
        Some("object") => "table".into(),
        _ => "string".into(),
    }
}
