import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Caps the message size at 8 MB, and rejects segment settings and the retention of a topic named "*forbidden*". */
public class RestrictivePolicy implements CreateTopicPolicy {
    @Override
    public void validate(RequestMetadata request) {
        if (request.topic().startsWith("__")) {
            return;
        }
        var config = request.configs();
        if (Long.parseLong(config.getOrDefault("max.message.bytes", "0")) > 8_000_000) {
            throw new PolicyViolationException("max.message.bytes exceeds 8000000");
        }
        if (config.keySet().stream().anyMatch(key -> key.startsWith("segment."))) {
            throw new PolicyViolationException("segment settings are not allowed");
        }
        if (request.topic().contains("forbidden") && config.containsKey("retention.ms")) {
            throw new PolicyViolationException("retention.ms is not allowed");
        }
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
