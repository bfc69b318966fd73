//! Serde's messages in plain words. Its errors keep nothing but their text, so the text is what is read.

/// Says what was wanted without naming a Rust type. A value of the wrong kind or size is not repeated,
/// since it may be a secret or a prompt.
pub fn plain(message: &str) -> String {
    if let Some((complaint, expected)) = message.rsplit_once(", expected ") {
        let wanted = wanted(expected);
        if let Some(found) = complaint.strip_prefix("invalid type: ") {
            return format!("expected {wanted}, not {}", kind(found));
        }
        if complaint.starts_with("invalid value: ") || complaint.starts_with("invalid length ") {
            return format!("expected {wanted}");
        }
    }
    if message.starts_with("no variant of enum ") {
        return "it lacks the key that says which kind it is".into();
    }
    // TOML's words for a table or a number where one of a few names belongs.
    if message.starts_with("wanted ") {
        return "expected a name in quotes".into();
    }
    let message = message.replace(" field `", " key `").replace("unknown variant `", "unknown value `");
    let mut quoted = message.split('`').skip(1).step_by(2);
    if let Some((unknown, _)) = message.split_once("`, expected ")
        && let Some(written) = quoted.next()
        && let Some(meant) = closest(written, quoted)
    {
        return format!("{unknown}`; did you mean `{meant}`?");
    }
    message
}

/// The known name that `name` was most likely meant to be.
pub fn closest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    let scored = known.into_iter().map(|known| (strsim::jaro_winkler(&name, &known.to_lowercase()), known));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, known)| known)
}

const TABLE: &str = "keys with values, as in {…}";
const LIST: &str = "a list, in [brackets]";
const TEXT: &str = "text in quotes";

/// What our own types expect is in plain words already, and passes through.
fn wanted(expected: &str) -> String {
    if let Some(range) = range(expected) {
        return format!("a whole number{range}");
    }
    if let Some(count) =
        expected.strip_prefix("a tuple of size ").or(expected.strip_prefix("an array of length "))
    {
        return format!("a list of {count} items");
    }
    let words = match expected {
        "f32" | "f64" | "a JSON number" => "a number",
        "a boolean" => "true or false",
        "a string" | "a borrowed string" | "path string" => TEXT,
        "a sequence" => LIST,
        "a map" => TABLE,
        "variant identifier" | "unit" => "a name in quotes",
        _ if expected.starts_with("struct ") => TABLE,
        _ if expected.starts_with("enum ") => "a name in quotes",
        _ => expected,
    };
    words.into()
}

/// The range of the integer type that `expected` names, if it names one. A bound that nobody meets is left out.
fn range(expected: &str) -> Option<String> {
    let (name, least) = expected.strip_prefix("a nonzero ").map_or((expected, 0), |name| (name, 1));
    let (least, most): (i64, i64) = match name {
        "u8" => (least, u8::MAX.into()),
        "u16" => (least, u16::MAX.into()),
        "u32" => (least, u32::MAX.into()),
        "u64" | "u128" | "usize" => return Some(format!(" from {least} up")),
        "i8" => (i8::MIN.into(), i8::MAX.into()),
        "i16" => (i16::MIN.into(), i16::MAX.into()),
        "i32" => (i32::MIN.into(), i32::MAX.into()),
        "i64" | "i128" | "isize" => return Some(String::new()),
        _ => return None,
    };
    Some(format!(" from {least} to {most}"))
}

fn kind(found: &str) -> &'static str {
    match found.split(' ').next().unwrap_or_default() {
        "string" | "character" => TEXT,
        "integer" => "a number",
        "floating" => "a number with a decimal point",
        "boolean" => "true or false",
        "null" | "unit" => "null",
        "sequence" => "a list",
        "map" => "keys with values",
        _ => "this kind of value",
    }
}
