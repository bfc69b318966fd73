//! Finds the images in a conversation, in the shapes of all three APIs.

use serde_json::Value;

/// The URL or the data of a part that is an image.
pub fn source(part: &Value) -> Option<&str> {
    let source = match part["type"].as_str()? {
        "image_url" | "input_image" => &part["image_url"],
        "image" => &part["source"],
        _ => return None,
    };
    source.as_str().or(source["url"].as_str()).or(source["data"].as_str())
}

/// What a message or a tool's result holds.
pub fn inner_parts(part: &Value) -> &Value {
    part.get("content").unwrap_or(&part["output"])
}

/// The source of each image in a part, a message or a list of them.
pub fn within(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(within).collect(),
        Value::Object(_) => source(value).map_or_else(|| within(inner_parts(value)), |image| vec![image]),
        _ => Vec::new(),
    }
}

/// Whether a real engine would have to download it.
pub fn is_remote(source: &str) -> bool {
    source.starts_with("http://") || source.starts_with("https://")
}
