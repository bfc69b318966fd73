//! Looking into a value without building it.

use std::borrow::Cow;

use super::Reader;

/// The text of one value. Asking it for something that it is not gives `None`, never an error.
#[derive(Clone, Copy, Debug)]
pub struct Json<'a>(pub &'a [u8]);

impl<'a> Json<'a> {
    /// Visits an object's members, up to the first flaw. Returns whether there was none.
    pub fn members(self, mut visit: impl FnMut(&[u8], Json<'a>)) -> bool {
        Reader::new(self.0).object(|reader, key| reader.value().map(|value| visit(key, value))).is_ok()
    }

    /// Visits an array's items, up to the first flaw.
    pub fn items(self, mut visit: impl FnMut(Json<'a>)) {
        let _ = Reader::new(self.0).array(|reader| reader.value().map(&mut visit));
    }

    /// The last member called `name`, unless it is null.
    pub fn get(self, name: &str) -> Option<Json<'a>> {
        let mut found = None;
        self.members(|key, value| {
            if key == name.as_bytes() {
                found = value.present();
            }
        });
        found
    }

    pub fn present(self) -> Option<Self> {
        (self.0 != b"null").then_some(self)
    }

    pub fn text(self) -> Option<Cow<'a, str>> {
        match Reader::new(self.0).text().ok()? {
            Cow::Borrowed(bytes) => std::str::from_utf8(bytes).ok().map(Cow::Borrowed),
            Cow::Owned(bytes) => String::from_utf8(bytes).ok().map(Cow::Owned),
        }
    }

    /// A finite number. One in quotes counts, because Python engines read it as a number too.
    pub fn number(self) -> Option<f64> {
        let text = self.text().or_else(|| std::str::from_utf8(self.0).ok().map(Cow::Borrowed))?;
        text.trim().parse().ok().filter(|number: &f64| number.is_finite())
    }

    /// A number that is not negative, saturating at `u32::MAX`.
    pub fn count(self) -> Option<u32> {
        if (1..=9).contains(&self.0.len()) && self.0.iter().all(u8::is_ascii_digit) {
            return Some(self.0.iter().fold(0, |count, digit| 10 * count + u32::from(digit - b'0')));
        }
        self.number().filter(|number| *number >= 0.0).map(|number| number as u32)
    }

    pub fn is_true(self) -> bool {
        self.0 == b"true"
    }
}
