// SPDX-License-Identifier: GPL-2.0

//! The names of classes, methods, attributes and traps, in both directions.

use mad_proto::wire::class::{self, CM, PERFORMANCE, SA, SM, SM_DIRECTED};

type Names<T> = &'static [(T, &'static str)];

#[rustfmt::skip]
const CLASSES: Names<u8> = &[
    (SM, "sm"), (SM_DIRECTED, "sm-dr"), (SA, "sa"), (PERFORMANCE, "perf"), (class::BASEBOARD, "bm"),
    (class::DEVICE_MANAGEMENT, "devmgt"), (CM, "cm"), (0x08, "snmp"),
    (class::DEVICE_ADMINISTRATION, "devadm"), (class::BOOT_INFORMATION, "bis"), (0x21, "cc"),
];

#[rustfmt::skip]
const METHODS: Names<u8> = &[
    (0x01, "Get"), (0x02, "Set"), (0x03, "Send"), (0x05, "Trap"), (0x06, "Report"),
    (0x07, "TrapRepress"), (0x12, "GetTable"), (0x13, "GetTraceTable"), (0x14, "GetMulti"),
    (0x15, "Delete"), (0x81, "GetResp"), (0x86, "ReportResp"), (0x92, "GetTableResp"),
    (0x94, "GetMultiResp"), (0x95, "DeleteResp"),
];

/// Attributes, with the classes that have them. No classes stands for all.
#[rustfmt::skip]
const ATTRIBUTES: &[(&[u8], Names<u16>)] = &[
    (&[], &[(0x01, "ClassPortInfo"), (0x02, "Notice"), (0x03, "InformInfo")]),
    (&[SM, SM_DIRECTED], &[
        (0x10, "NodeDescription"), (0x11, "NodeInfo"), (0x12, "SwitchInfo"), (0x14, "GUIDInfo"),
        (0x15, "PortInfo"), (0x16, "P_KeyTable"), (0x17, "SLtoVLMappingTable"),
        (0x18, "VLArbitrationTable"), (0x19, "LinearForwardingTable"), (0x1a, "RandomForwardingTable"),
        (0x1b, "MulticastForwardingTable"), (0x20, "SMInfo"), (0x30, "VendorDiag"), (0x31, "LedInfo"),
        (0x33, "PortInfoExtended"), (0xff90, "MlnxExtPortInfo"),
    ]),
    (&[SA], &[
        (0x11, "NodeRecord"), (0x12, "PortInfoRecord"), (0x13, "SLtoVLMappingTableRecord"),
        (0x14, "SwitchInfoRecord"), (0x15, "LinearForwardingTableRecord"),
        (0x16, "RandomForwardingTableRecord"), (0x17, "MulticastForwardingTableRecord"),
        (0x18, "SMInfoRecord"), (0x20, "LinkRecord"), (0x30, "GuidInfoRecord"), (0x31, "ServiceRecord"),
        (0x33, "P_KeyTableRecord"), (0x35, "PathRecord"), (0x36, "VLArbitrationTableRecord"),
        (0x38, "MCMemberRecord"), (0x39, "TraceRecord"), (0x3a, "MultiPathRecord"),
        (0x3b, "ServiceAssociationRecord"), (0xf3, "InformInfoRecord"),
    ]),
    (&[PERFORMANCE], &[
        (0x10, "PortSamplesControl"), (0x11, "PortSamplesResult"), (0x12, "PortCounters"),
        (0x15, "PortRcvErrorDetails"), (0x16, "PortXmitDiscardDetails"), (0x1d, "PortCountersExtended"),
    ]),
    (&[class::DEVICE_MANAGEMENT], &[
        (0x10, "IOUnitInfo"), (0x11, "IOControllerProfile"), (0x12, "ServiceEntries"),
    ]),
    (&[CM], &[
        (0x10, "REQ"), (0x11, "MRA"), (0x12, "REJ"), (0x13, "REP"), (0x14, "RTU"), (0x15, "DREQ"),
        (0x16, "DREP"), (0x17, "SIDR_REQ"), (0x18, "SIDR_REP"), (0x19, "LAP"), (0x1a, "APR"),
    ]),
];

#[rustfmt::skip]
const TRAPS: Names<u16> = &[
    (64, "port-in-service"), (65, "port-out-of-service"), (66, "group-created"), (67, "group-deleted"),
    (68, "unpath"), (69, "repath"), (128, "link-state-changed"), (129, "link-integrity"),
    (130, "buffer-overrun"), (131, "flow-control-watchdog"), (144, "local-change"),
    (145, "system-guid-changed"), (256, "bad-m-key"), (257, "bad-p-key"), (258, "bad-q-key"),
    (259, "bad-p-key-at-switch"),
];

fn name_of<T: PartialEq>(names: Names<T>, value: T) -> Option<&'static str> {
    let entry = names.iter().find(|entry| entry.0 == value);
    entry.map(|entry| entry.1)
}

/// Finds a name in any letter case, with or without hyphens and underscores.
fn value_of<T: Copy>(names: Names<T>, text: &str) -> Option<T> {
    let plain = |text: &str| text.trim().replace(['-', '_'], "").to_lowercase();
    let entry = names.iter().find(|entry| plain(entry.1) == plain(text));
    entry.map(|entry| entry.0)
}

pub fn class(class: u8) -> String {
    name_of(CLASSES, class).map_or_else(|| format!("{class:#04x}"), Into::into)
}

pub fn method(method: u8) -> String {
    name_of(METHODS, method).map_or_else(|| format!("{method:#04x}"), Into::into)
}

pub fn attribute(class: u8, id: u16) -> String {
    let mut groups = (ATTRIBUTES.iter()).filter(|(of, _)| of.is_empty() || of.contains(&class));
    let name = groups.find_map(|(_, names)| name_of(names, id));
    name.map_or_else(|| format!("{id:#06x}"), Into::into)
}

pub fn trap(number: u16) -> Option<&'static str> {
    name_of(TRAPS, number)
}

/// Parses a decimal number, or a hexadecimal one after `0x`.
pub fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let text = text.trim().to_lowercase();
    let value = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let value = value.ok().and_then(|value| value.try_into().ok());
    value.ok_or_else(|| format!("expected a number of at most {} bits", 8 * size_of::<T>()))
}

fn parse(names: Names<u8>, text: &str) -> Result<u8, String> {
    value_of(names, text)
        .map_or_else(|| number(text), Ok)
        .map_err(|error| {
            let names: Vec<_> = names.iter().map(|entry| entry.1).collect();
            format!("{error}, or one of {}", names.join(", "))
        })
}

pub fn parse_class(text: &str) -> Result<u8, String> {
    parse(CLASSES, text)
}

pub fn parse_method(text: &str) -> Result<u8, String> {
    parse(METHODS, text)
}

/// An attribute that the user has named.
#[derive(Clone, Debug, PartialEq)]
pub struct Attribute {
    pub id: u16,
    /// The classes in which the id has that name, or none for all.
    pub classes: &'static [u8],
}

pub fn parse_attribute(text: &str) -> Result<Attribute, String> {
    let named = |&(classes, names)| value_of(names, text).map(|id| Attribute { id, classes });
    let numbered = || number(text).map(|id| Attribute { id, classes: &[] });
    (ATTRIBUTES.iter().find_map(named).map_or_else(numbered, Ok))
        .map_err(|error| format!("{error}, or a name such as PortInfo or PathRecord"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_people_type_them() {
        for text in ["sm-dr", " SM_DR ", "0X81", "129"] {
            assert_eq!(parse_class(text), Ok(SM_DIRECTED), "{text}");
        }
        assert_eq!(parse_method("gettableresp"), Ok(0x92));
        assert!(parse_class("256").unwrap_err().contains("sm-dr"));
    }

    #[test]
    fn an_attribute_name_belongs_to_its_classes() {
        let (id, classes) = (0x11, &[SA][..]);
        assert_eq!(parse_attribute("noderecord"), Ok(Attribute { id, classes }));
        assert_eq!(attribute(SM, id), "NodeInfo");
        assert_eq!(attribute(0x32, id), "0x0011");
    }
}
