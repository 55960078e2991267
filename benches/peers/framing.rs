//! The framings, implemented separately from pipewright's so that they can check it.

#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    Line,
    Delimiter,
    FixedLength,
    LengthField,
    Varint,
    Json,
    SyslogCounted,
    SyslogLine,
    Mllp,
}

impl Framing {
    pub const ALL: [Self; 9] = [
        Self::Line,
        Self::Delimiter,
        Self::FixedLength,
        Self::LengthField,
        Self::Varint,
        Self::Json,
        Self::SyslogCounted,
        Self::SyslogLine,
        Self::Mllp,
    ];

    pub const DELIMITER: &str = "##";

    pub fn name(self) -> &'static str {
        match self {
            Self::Line => "line",
            Self::Delimiter => "delimiter",
            Self::FixedLength => "fixed_length",
            Self::LengthField => "length_field",
            Self::Varint => "varint",
            Self::Json => "json",
            Self::SyslogCounted => "syslog (counted)",
            Self::SyslogLine => "syslog (lines)",
            Self::Mllp => "mllp",
        }
    }

    /// What goes before and after a payload of this length.
    pub fn envelope(self, length: usize) -> (Vec<u8>, &'static [u8]) {
        match self {
            Self::Line | Self::Json | Self::SyslogLine => (Vec::new(), b"\n"),
            Self::Delimiter => (Vec::new(), Self::DELIMITER.as_bytes()),
            Self::FixedLength => (Vec::new(), b""),
            Self::LengthField => ((length as u32).to_be_bytes().to_vec(), b""),
            Self::Varint => (varint(length), b""),
            Self::SyslogCounted => (format!("{length} ").into_bytes(), b""),
            Self::Mllp => (vec![0x0b], b"\x1c\r"),
        }
    }
}

fn varint(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}
