# Shared by the start scripts, which run in their data directory and get their own address as $1.
set -eu
umask 077
address=$1
service=fuzzyserve

query_redis() { REDISCLI_AUTH=$REDIS_PASSWORD timeout 2 redis-cli -h "$@" 2>/dev/null; }

# Prints the primary's address according to each Sentinel that answers.
list_primary_votes() {
  for sentinel in "$SENTINEL_1" "$SENTINEL_2" "$SENTINEL_3"; do
    REDISCLI_AUTH=$SENTINEL_PASSWORD timeout 2 redis-cli -h "$sentinel" -p 26379 \
      sentinel get-master-addr-by-name $service 2>/dev/null |
      grep -Fx -e "$REDIS_1" -e "$REDIS_2" -e "$REDIS_3" || true
  done
}

# Prints the primary's address if two Sentinels agree on it.
find_primary() { list_primary_votes | sort | uniq -d; }

quote_value() { printf '"%s"' "$(printf %s "$1" | sed 's/["\\]/\\&/g')"; }
