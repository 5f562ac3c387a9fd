"""Clean rank tables of each version."""

import itertools
import json


def version_1(ranks_per_server, version="1.0", host_ips=()):
    ranks = itertools.count()
    servers = []
    for index, count in enumerate(ranks_per_server):
        devices = [
            {
                "device_id": str(i),
                "device_ip": f"198.{51 + index // 256}.{index % 256}.{i % 256}",
                "rank_id": str(rank := next(ranks)),
            }
            | ({"super_device_id": str(rank)} if version == "1.2" else {})
            for i in range(count)
        ]
        servers.append(
            {"server_id": f"server-{index}", "device": devices}
            | ({"host_ip": host_ips[index]} if host_ips else {})
        )
    table = {
        "status": "completed",
        "version": version,
        "server_count": str(len(servers)),
        "server_list": servers,
    }
    if version == "1.2":
        table["super_pod_list"] = [
            {
                "super_pod_id": "0",
                "server_list": [{"server_id": server["server_id"]} for server in servers],
            }
        ]
    return table


def version_2(size):
    def level(rank):
        address = {"addr_type": "IPV4", "addr": f"198.51.100.{rank % 256}", "ports": ["0/0"]}
        return {
            "net_layer": 0,
            "net_instance_id": "pod",
            "net_type": "TOPO_FILE_DESC",
            "rank_addr_list": [address],
        }

    ranks = [
        {
            "rank_id": rank,
            "local_id": rank % 64,
            "device_id": rank % 64,
            "level_list": [level(rank)],
        }
        for rank in range(size)
    ]
    return {"version": "2.0", "rank_count": size, "rank_list": ranks}


def save(directory, table, name="ranks.json"):
    """`table` is a dict, or the file's text or bytes."""
    text = json.dumps(table, indent=2) if isinstance(table, dict) else table
    path = directory / name
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path
