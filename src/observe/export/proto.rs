//! As much of the protobuf encoding as OTLP's traces need, which spares the build a code generator.

#[derive(Default)]
pub(super) struct Message(pub Vec<u8>);

/// An attribute's value.
pub(super) enum Value<'a> {
    Text(&'a str),
    Flag(bool),
    Count(u64),
    Number(f64),
}

const VARINT: u8 = 0;
const FIXED: u8 = 1;
const SIZED: u8 = 2;

impl Message {
    pub fn bytes(&mut self, field: u8, bytes: impl AsRef<[u8]>) {
        self.key(field, SIZED);
        self.varint(bytes.as_ref().len() as u64);
        self.0.extend_from_slice(bytes.as_ref());
    }

    pub fn count(&mut self, field: u8, count: u64) {
        self.key(field, VARINT);
        self.varint(count);
    }

    pub fn fixed(&mut self, field: u8, bits: u64) {
        self.key(field, FIXED);
        self.0.extend_from_slice(&bits.to_le_bytes());
    }

    pub fn nested(&mut self, field: u8, fill: impl FnOnce(&mut Self)) {
        let mut inner = Self::default();
        fill(&mut inner);
        self.bytes(field, inner.0);
    }

    /// A `KeyValue` with its `AnyValue`. No value, no attribute.
    pub fn attribute(&mut self, field: u8, key: &str, value: Option<Value<'_>>) {
        let Some(value) = value else { return };
        self.nested(field, |pair| {
            pair.bytes(1, key);
            pair.nested(2, |any| match value {
                Value::Text(text) => any.bytes(1, text),
                Value::Flag(flag) => any.count(2, flag.into()),
                Value::Count(count) => any.count(3, count),
                Value::Number(number) => any.fixed(4, number.to_bits()),
            });
        });
    }

    fn key(&mut self, field: u8, wire_type: u8) {
        self.varint(u64::from(field) << 3 | u64::from(wire_type));
    }

    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_spelled_as_the_encoding_guide_has_them() {
        let mut message = Message::default();
        message.count(1, 150);
        message.bytes(2, "testing");
        message.nested(3, |inner| inner.count(1, 150));
        message.fixed(16, 1);
        assert_eq!(hex::encode(message.0), "089601120774657374696e671a0308960181010100000000000000");
    }
}
