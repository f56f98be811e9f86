// SPDX-License-Identifier: GPL-2.0
/*
 * print_notices DEVICE PORT [TRAP...]
 *
 * Prints the SA's notices, beside any other program that gets them. With trap
 * numbers it subscribes to those. Without, it hears what others subscribed to.
 */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <rdma/ib_user_mad_ext.h>
#include <stdio.h>
#include <sys/ioctl.h>

#include "number.h"

struct notice {
	uint8_t generic_and_type;
	uint8_t producer[3];
	__be16 trap;
	__be16 issuer_lid;
	__be16 count;
	uint8_t details[54];
};

/* Listening needs only a flag, which libibumad passes on. */
static void listen_only(int port)
{
	struct umad_reg_attr attr = {
		.mgmt_class = UMAD_CLASS_SUBN_ADM,
		.mgmt_class_version = UMAD_SA_CLASS_VERSION,
		.method_mask = { 1 << UMAD_METHOD_REPORT },
		.flags = IB_MAD_LISTEN,
	};
	uint32_t id;

	errno = umad_register2(port, &attr, &id);
	if (errno)
		err(1, "cannot listen");
}

static void subscribe(int port, int count, char **traps)
{
	struct ib_user_mad_reg_ext reg = {
		.size = sizeof(reg),
		.qpn = 1,
		.mgmt_class = UMAD_CLASS_SUBN_ADM,
		.mgmt_class_version = UMAD_SA_CLASS_VERSION,
		.method_mask = { 1 << UMAD_METHOD_REPORT },
		.flags = IB_MAD_LISTEN,
		.filter.num_traps = count,
	};

	for (int i = 0; i < count; i++)
		reg.filter.traps[i] = number(traps[i], UINT16_MAX);
	if (ioctl(umad_get_fd(port), IB_USER_MAD_REGISTER_AGENT_EXT, &reg))
		err(1, "cannot subscribe");
}

static void print(const struct notice *notice)
{
	unsigned int trap = ntohs(notice->trap);
	char gid[INET6_ADDRSTRLEN];

	if (!(notice->generic_and_type & 0x80))
		printf("vendor notice from LID %u\n", ntohs(notice->issuer_lid));
	else if (trap == IB_MAD_GAP_TRAP)
		puts("subscribed; earlier notices may have been missed");
	else if (trap >= 64 && trap <= 67)
		printf("trap %u about GID %s\n", trap,
		       inet_ntop(AF_INET6, notice->details + 6, gid, sizeof(gid)));
	else
		printf("trap %u from LID %u\n", trap, ntohs(notice->issuer_lid));
}

int main(int argc, char **argv)
{
	struct ib_user_mad_features has = { .size = sizeof(has) };
	void *record;
	int port;

	if (argc < 3 || argc - 3 > IB_MAD_MAX_TRAPS)
		errx(2, "usage: print_notices DEVICE PORT [up to %d TRAPs]", IB_MAD_MAX_TRAPS);
	port = umad_open_port(argv[1], number(argv[2], UINT8_MAX));
	if (port < 0)
		errx(1, "cannot open port %s of %s", argv[2], argv[1]);
	if (ioctl(umad_get_fd(port), IB_USER_MAD_QUERY_FEATURES, &has) ||
	    !(has.features & IB_MAD_FEATURE_SUBSCRIBE))
		errx(1, "the loaded ib_core and ib_umad cannot share notices");

	if (argc > 3)
		subscribe(port, argc - 3, argv + 3);
	else
		listen_only(port);
	setlinebuf(stdout);
	puts("listening");

	record = umad_alloc(1, umad_size() + sizeof(struct umad_sa_packet));
	if (!record)
		err(1, "cannot allocate");
	for (;;) {
		struct umad_sa_packet *report = umad_get_mad(record);
		int length = sizeof(*report);

		if (umad_recv(port, record, &length, -1) < 0)
			err(1, "cannot receive");
		if (ntohs(report->mad_hdr.attr_id) == UMAD_ATTR_NOTICE)
			print((struct notice *)report->data);
	}
}
