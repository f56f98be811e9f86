// SPDX-License-Identifier: GPL-2.0

//! Where the emulated HCAs go.

use super::*;

/// Hosts `x` and `y` are on two subnets, by opposite ports.
const PLANES: &str = r#"Switch 2 "a"
[1] "x"[1] 4xQDR
[2] "y"[2]
Switch 2 "b"
[1] "x"[2] 1xDDR
[2] "y"[1]
Hca 2 "x"
[1] "a"[1]
[2] "b"[1]
Hca 2 "y"
[1] "b"[2]
[2] "a"[2]
"#;

/// Places HCAs on four leaves with three hosts each, and lists them, or gives the refusal.
fn place(cards: &str, names: &str, count: Option<usize>) -> String {
    let hosts = Hosts {
        cards: (cards.split_whitespace().map(|card| card.parse().unwrap())).collect(),
        names: names.split_whitespace().map(Into::into).collect(),
        count,
    };
    match Topology::fat_tree(4, 1, 3).unwrap().with_hosts(&hosts) {
        Ok(topology) => {
            let hcas = topology.replaced().into_iter().zip(topology.cards());
            Vec::from_iter(hcas.map(|((_, name), card)| format!("{name}:{card}"))).join(" ")
        }
        Err(error) => error.to_string(),
    }
}

#[test]
fn hcas_replace_the_named_cas_and_the_rest_are_spread_out() {
    assert_eq!(place("", "", None), "node-1:tavor node-4:tavor");
    assert_eq!(place("mlx5", "NODE-7", None), "node-7:mlx5");
    assert_eq!(
        place("mlx5 mlx4", "node-2", None),
        "node-2:mlx5 node-4:mlx4"
    );
    assert_eq!(
        place("mlx4", "0x2c90300000050 0x2c90300000041", Some(4)),
        "node-3:mlx4 node-2:mlx4 node-4:mlx4 node-7:mlx4"
    );
    assert_eq!(
        place("", "", Some(8))
            .replace(":tavor", "")
            .replace("node-", ""),
        "1 4 7 10 2 3 5 6"
    );
}

#[test]
fn a_choice_that_cannot_be_met_is_refused_with_its_cause() {
    for (cards, names, count, expected) in [
        ("", "", Some(0), "1 to 8 emulated HCAs, not 0"),
        ("", "", Some(9), "1 to 8 emulated HCAs, not 9"),
        ("", "node-1 node-2", Some(1), "more CAs to replace (2)"),
        ("mlx4 mlx5", "", Some(3), "2 models are given for 3 HCAs"),
        ("", "leaf-1", None, "there is no CA \"leaf-1\""),
        ("", "node-1 Node-1", None, "\"node-1\" is named twice"),
    ] {
        let refusal = place(cards, names, count);
        assert!(refusal.contains(expected), "{refusal}");
    }
    let three = Hosts {
        count: Some(3),
        ..Hosts::default()
    };
    let refusal = Topology::parse(PLANES).unwrap().with_hosts(&three);
    assert!(refusal.unwrap_err().to_string().ends_with("has 2"));
}

#[test]
fn a_fabric_with_one_ca_gets_one_hca() {
    let topology = Topology::fat_tree(1, 1, 1).unwrap();
    assert_eq!(topology.cards().len(), 1);
}

#[test]
fn a_ca_that_is_not_replaced_after_all_is_as_in_the_file() {
    let hosts = Hosts {
        names: vec!["two".into()],
        ..Hosts::default()
    };
    let built = sample().with_hosts(&hosts).unwrap().built();
    assert_eq!(built.nodes[3], sample().nodes[3]);
    let link = built.links[0];
    assert_eq!((link.ends[1].port, &*link.rate.to_string()), (2, "4xHDR"));
}

#[test]
fn both_ports_of_a_card_keep_their_cables_and_run_at_its_rate() {
    let topology = Topology::parse(PLANES).unwrap();
    let topology = topology.with_cards([Model::Mlx5.into(), Model::Mlx4.into()]);
    let links = topology.built().links.into_iter();
    let links = Vec::from_iter(links.map(|link| format!("{} {}", link.ends[1].port, link.rate)));
    assert_eq!(links, ["1 4xEDR", "1 4xFDR", "2 4xEDR", "2 4xFDR"]);
    assert!(!topology.is_one_subnet());
    for note in [
        "the file holds separate subnets",
        "hca 0 \"x\": port 2 runs at the card's 4xEDR, in place of the file's 1xDDR",
        "hca 1 \"y\": ports 1 and 2 change places",
    ] {
        assert!(has_note(&topology, note), "{:?}", topology.notes());
    }
}
