//! Numbers, and the long lists of them that a prompt of token ids is.

use super::{Reader, Result};

impl Reader<'_> {
    pub(super) fn number(&mut self) -> Result {
        self.eat(b"-");
        if !self.eat(b"0") {
            self.digits()?;
        }
        if self.eat(b".") {
            self.digits()?;
        }
        if self.eat(b"eE") {
            self.eat(b"+-");
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> Result {
        let count = self.rest().iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count == 0 { self.error("expected a digit") } else { Ok(()) }
    }

    /// Inside an array, passes over whole numbers and their commas for as long as that is quick to do.
    /// It stops before an item, and leaves at least the last one.
    pub(super) fn skip_integers(&mut self) {
        let (Some(b'1'..=b'9'), rest) = (self.peek(), self.rest()) else { return };
        let mut length = 0;
        while rest[length..].first_chunk().is_some_and(is_list_of_integers) {
            length += BLOCK;
        }
        self.at += rest[..length].iter().rposition(|&byte| byte == b',').map_or(0, |comma| comma + 1);
    }

    /// Like `skip_integers`, but hands the numbers to `piece`, as four bytes each.
    pub fn integers(&mut self, mut piece: impl FnMut(&[u8])) {
        self.peek();
        let (text, first) = (self.rest(), self.at);
        self.skip_integers();
        // Finding the commas first lets the processor read several numbers at once.
        let (mut start, mut numbers) = (0, [[0; 4]; 32]);
        for (index, block) in text[..self.at - first].as_chunks().0.iter().enumerate() {
            let mut commas = comma_bits(block);
            let count = numbers.len().min(commas.count_ones() as usize);
            for number in &mut numbers[..count] {
                let end = index * 64 + commas.trailing_zeros() as usize;
                *number = integer(&text[start..], end - start).to_le_bytes();
                (start, commas) = (end + 1, commas & (commas - 1));
            }
            piece(numbers[..count].as_flattened());
        }
        for number in text[start..self.at - first].split_inclusive(|&byte| byte == b',') {
            piece(&integer(number, number.len() - 1).to_le_bytes());
        }
    }
}

/// A bit for each byte, set for a comma.
fn comma_bits(block: &[u8; 64]) -> u64 {
    let flags = block.map(|byte| u8::from(byte == b','));
    // The product gathers the lowest bit of each byte in its top byte.
    let gather = |flags: &[u8; 8]| u64::from_le_bytes(*flags).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks().0.iter().rev().fold(0, |bits, flags| bits << 8 | gather(flags))
}

/// The whole number in the first `length` bytes of `text`, modulo 2³². A leading space reads as zero.
#[inline]
pub fn integer(text: &[u8], length: usize) -> u32 {
    let (Some(word), 1..=8) = (text.first_chunk(), length) else {
        let append = |number: u32, digit: &u8| number.wrapping_mul(10).wrapping_add(u32::from(digit & 15));
        return text[..length].iter().fold(0, append);
    };
    // Each step joins neighbours, so that digits become pairs, then fours, then the number.
    let digits = (u64::from_le_bytes(*word) & 0x0f0f_0f0f_0f0f_0f0f) << (64 - 8 * length);
    let pairs = (digits.wrapping_mul((10 << 8) + 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul((100 << 16) + 1) >> 16) & 0x0000_ffff_0000_ffff;
    (fours.wrapping_mul((10_000 << 32) + 1) >> 32) as u32
}

const BLOCK: usize = 32;

/// Whether each byte is followed by what may follow it in `1,20, 300`. Has no early exit, so that the
/// compiler turns it into vector instructions.
fn is_list_of_integers(block: &[u8; BLOCK + 2]) -> bool {
    (0..BLOCK).fold(true, |good, at| {
        let (byte, next) = (block[at], block[at + 1]);
        let starts_number = next.is_ascii_digit() & !((next == b'0') & block[at + 2].is_ascii_digit());
        good & ((byte.is_ascii_digit() & (next.is_ascii_digit() | (next == b',')))
            | ((byte == b',') & (starts_number | (next == b' ')))
            | ((byte == b' ') & starts_number))
    })
}
