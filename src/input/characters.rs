//! Characters that come with text pasted from a page or a chat, and that the eye takes for others or misses.

use std::ops::Range;

/// Words to end an error with, which name the first such character in `text`. Empty if it has none.
pub fn hint(text: &str) -> String {
    let named =
        text.split_inclusive(|next: char| next.is_ascii() && !next.is_ascii_alphabetic()).find_map(|word| {
            let has_latin = word.contains(|letter: char| letter.is_ascii_alphabetic());
            word.chars().find_map(|character| Some((character, name(character, has_latin)?)))
        });
    let Some((character, name)) = named else { return String::new() };
    format!("; there is {name} (U+{:04X}) here, so type this part again", u32::from(character))
}

/// The [`hint`] for the bytes at which a parser stopped, and for the words that touch them.
pub fn hint_around(text: &str, place: Range<usize>) -> String {
    let is_break = |character: char| character.is_ascii_whitespace() || character == ',';
    let start = text.floor_char_boundary(place.start);
    let end = text.ceil_char_boundary(place.end.max(start));
    let start = text[..start].rfind(is_break).map_or(0, |at| at + 1);
    let end = text[end..].find(is_break).map_or(text.len(), |at| end + at);
    hint(&text[start..end])
}

/// A Greek or Cyrillic letter is suspect only in a word that also has Latin ones.
fn name(character: char, among_latin: bool) -> Option<&'static str> {
    Some(match character {
        '\t' | '\n' | '\r' | ' ' => return None,
        '\u{a0}' | '\u{2007}' | '\u{202f}' => "a non-breaking space",
        '\u{200b}' => "a zero-width space",
        '\u{feff}' => "a byte order mark",
        '\u{ad}' => "a soft hyphen",
        '\u{200c}'..='\u{200f}'
        | '\u{202a}'..='\u{202e}'
        | '\u{2060}'..='\u{206f}'
        | '\u{fe00}'..='\u{fe0f}' => "an invisible character",
        '\u{2018}'..='\u{201f}' => "a curly quote",
        '«' | '»' | '´' | '′' | '″' => "a look-alike of a quote",
        '\u{2010}'..='\u{2015}' | '\u{2212}' => "a look-alike of a hyphen",
        '\u{ff01}'..='\u{ff5e}' => "a full-width character",
        '\u{370}'..='\u{4ff}' if among_latin => "a Greek or Cyrillic letter",
        _ if character.is_control() => "a control character",
        _ if character.is_whitespace() => "a look-alike of a space",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn look_alikes_are_named_and_other_languages_are_not() {
        assert_eq!(
            hint("a\u{a0}b"),
            "; there is a non-breaking space (U+00A0) here, so type this part again"
        );
        assert!(hint("m\u{430}x_queue").contains("a Greek or Cyrillic letter (U+0430)"));
        assert!(hint("a\u{2003}b").contains("a look-alike of a space"));
        assert_eq!(hint("pool = 'основной', '模型', 'café'\r\n"), "");
    }

    #[test]
    fn any_range_is_safe_and_only_the_words_at_it_count() {
        let text = "é “a” b";
        for (start, end) in (0..20).flat_map(|start| (0..20).map(move |end| (start, end))) {
            hint_around(text, start..end);
        }
        assert!(hint_around(text, 6..6).contains("U+201C"));
        assert_eq!(hint_around(text, 11..12), "");
    }
}
