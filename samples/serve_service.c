// SPDX-License-Identifier: GPL-2.0
/*
 * serve_service DEVICE PORT NAME [OPENSM_CONF]
 *
 * Answers every query for ServiceRecords with one record of this name. Run it
 * on the SM's port: the SA there goes on serving all other attributes.
 *
 * The SA never sees these queries, so checking their SM_Key falls to this
 * program. It takes the right key from the sa_key line of OpenSM's options.
 */
#include <arpa/inet.h>
#include <endian.h>
#include <err.h>
#include <errno.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <rdma/ib_user_mad_ext.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include "number.h"

#define DEFAULT_CONF "/etc/opensm/opensm.conf"
#define DEFAULT_SA_KEY 1

struct service_record {
	uint8_t id_gid_and_keys[48];
	char name[64];
	uint8_t data[64];
};

/* OpenSM runs without its default file too, so only another must exist. */
static uint64_t read_sa_key(const char *path)
{
	FILE *file = fopen(path ? path : DEFAULT_CONF, "r");
	uint64_t key = DEFAULT_SA_KEY;
	char *line = NULL, *end;
	size_t size = 0;

	if (!file && !path && errno == ENOENT)
		return key;
	path = path ? path : DEFAULT_CONF;
	if (!file)
		err(1, "cannot read %s", path);
	while (getline(&line, &size, file) >= 0) {
		char *word = strtok(line, " \t\r\n");

		if (!word || strcmp(word, "sa_key"))
			continue;
		word = strtok(NULL, " \t\r\n#");
		errno = 0;
		key = word ? strtoull(word, &end, 0) : 0;
		if (!word || *end || errno)
			errx(1, "the sa_key in %s is not a number", path);
	}
	if (ferror(file))
		err(1, "cannot read %s", path);
	free(line);
	fclose(file);
	return key;
}

/* A query may come without a key. One with a wrong key gets no answer at all. */
static int has_wrong_key(const struct umad_sa_packet *mad, uint64_t sa_key)
{
	__be64 key;

	memcpy(&key, mad->sm_key, sizeof(key));
	return key && be64toh(key) != sa_key;
}

/* Turns a query into its response, and returns the length of that. */
static int answer(struct umad_sa_packet *mad, const struct service_record *service)
{
	int is_table = mad->mad_hdr.method == UMAD_SA_METHOD_GET_TABLE;

	mad->mad_hdr.method |= UMAD_METHOD_RESP_MASK;
	mad->rmpp_hdr = (struct umad_rmpp_hdr){
		.rmpp_rtime_flags = is_table ? UMAD_RMPP_FLAG_ACTIVE : 0,
	};
	memset(mad->sm_key, 0, sizeof(mad->sm_key));
	mad->attr_offset = htons(sizeof(*service) / 8);
	memcpy(mad->data, service, sizeof(*service));
	return offsetof(struct umad_sa_packet, data) + sizeof(*service);
}

int main(int argc, char **argv)
{
	struct ib_user_mad_reg_ext reg = {
		.size = sizeof(reg),
		.qpn = 1,
		.mgmt_class = UMAD_CLASS_SUBN_ADM,
		.mgmt_class_version = UMAD_SA_CLASS_VERSION,
		.rmpp_version = UMAD_RMPP_VERSION,
		.method_mask = { 1 << UMAD_METHOD_GET | 1 << UMAD_SA_METHOD_GET_TABLE },
		.flags = IB_MAD_OVERRIDE,
		.filter = { .num_attrs = 1, .attrs = { UMAD_SA_ATTR_SERVICE_REC } },
	};
	struct service_record service = {};
	uint64_t sa_key;
	void *record;
	int port;

	if (argc < 4 || argc > 5 || strlen(argv[3]) >= sizeof(service.name))
		errx(2, "usage: serve_service DEVICE PORT NAME (of up to 63 bytes) [OPENSM_CONF]");
	sa_key = read_sa_key(argv[4]);
	strcpy(service.name, argv[3]);
	port = umad_open_port(argv[1], number(argv[2], UINT8_MAX));
	if (port < 0)
		errx(1, "cannot open port %s of %s", argv[2], argv[1]);
	if (ioctl(umad_get_fd(port), IB_USER_MAD_REGISTER_AGENT_EXT, &reg))
		err(1, "cannot take over ServiceRecord");
	setlinebuf(stdout);
	puts("serving");

	record = umad_alloc(1, umad_size() + sizeof(struct umad_sa_packet));
	if (!record)
		err(1, "cannot allocate");
	for (;;) {
		int length = sizeof(struct umad_sa_packet);

		if (umad_recv(port, record, &length, -1) < 0)
			err(1, "cannot receive");
		/* A record with a status tells of a response that was not acknowledged. */
		if (umad_status(record))
			continue;
		if (has_wrong_key(umad_get_mad(record), sa_key)) {
			printf("ignored a query from LID %u with a wrong SM_Key\n",
			       ntohs(umad_get_mad_addr(record)->lid));
			continue;
		}
		length = answer(umad_get_mad(record), &service);
		if (umad_send(port, reg.id, record, length, 0, 3) < 0)
			warn("cannot answer");
	}
}
